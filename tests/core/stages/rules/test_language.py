import pytest

from laya_plugins import BundleError
from shared_core.stages.rules import kernels
from tests.bundles import AMOUNT, feature, rule_only

FEATURES = [
    AMOUNT,
    rule_only("count", min=0, default=0),
    rule_only("age", optional=True),
    rule_only("country", "category", values=["CN", "DE"], default="DE"),
    rule_only("channel", "category", default="web"),
    rule_only("note", "text", default=""),
    feature("card", "id", default="none"),
    rule_only("net price", default=1),
    rule_only("priority", default=1),
]


def rule(when, extra_clauses=""):
    return f"rule r {{ when: {when} then: add flag x {extra_clauses} }}"


@pytest.mark.parametrize(
    ("when", "matching", "not_matching"),
    [
        ("amount - 1 * 2 > -(1 + 1) / 2", {"amount": 1.1}, {"amount": 1}),
        ("1_000 <= amount", {"amount": 1000}, {"amount": 999}),
        ("!(amount > 1) || amount == 5 && count == 1", {"amount": 5, "count": 1}, {"amount": 5}),
        ("amount / (count + 1) > 2", {"amount": 9}, {"amount": 9, "count": 8}),
        ("!missing(age) && age > 5", {"age": 6}, {}),
        ("missing(age) || age > 5", {}, {"age": 1}),
        ("amount * 1e308 - amount * 1e308 == 0", {"amount": 1e300}, None),
        ("country not in ['CN', 'DE']", {"country": "KP"}, {"country": "cn"}),
        ('channel == "APP"', {"channel": " app"}, {}),
        (
            "card == 4111111111111111111",
            {"card": "4111111111111111111"},
            {"card": 4111111111111111112},
        ),
        ('card == "ab"', {"card": "ab"}, {"card": "AB"}),
        ('contains(note, "退款")', {"note": "我要退款。"}, {"note": "退"}),
        ('note contains "a\\"#\\u00e9"', {"note": 'a"#é'}, {"note": "a"}),
        ('note contains_any ["a", "b"]', {"note": "xb"}, {"note": "B"}),
        ('starts_with(note, "re:")', {"note": "re: x"}, {"note": "x\ufdd0re:"}),
        ('card ends_with "42"', {"card": 1042}, {"card": 4210}),
        ('contains(note, "é x")', {"note": "e\u0301\xa0ｘ"}, {"note": "e x"}),
        ('country == "CN"', {"country": "ＣＮ"}, {}),
        ('note == ""', {"note": ""}, {"note": " "}),
        ("`net price` > priority", {"net price": 2}, {}),
    ],
)
def test_conditions(load, when, matching, not_matching):
    runtime = load(features=FEATURES, rules=rule(when), fallback_actions=["review"])
    assert runtime.decide({"amount": 1} | matching).rules == ("r",)
    assert not_matching is None or runtime.decide({"amount": 1} | not_matching).rules == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\n" + rule("amuont > 1"),
            "rules.laya:2: rule r: unknown name 'amuont'; did you mean 'amount'",
        ),
        (rule("amount > 1 and count > 1"), "rules.laya:1:27: unexpected 'and'; write &&"),
        (rule("amount = 1"), "write == to compare"),
        ("rule r { when: amount > 1", "unexpected end"),
        ("rule r { when: amount > 1 }", "write `when:` and `then:`"),
        (rule('amount > "5"'), "amount (a number) cannot be compared with '5' (a string)"),
        (rule('country > "CN"'), "has no order"),
        (rule("amount"), "is not true or false"),
        (rule("note + 1 > 0"), "`+` works on numbers"),
        (rule('contains(amount, "1")'), "works on a text"),
        (rule('contains(note, "")'), "not empty"),
        (rule('contain(note, "a")'), "did you mean 'contains()'"),
        (rule("amount > 1e999"), "too large"),
        (rule("confidence > 0.5"), "unknown name 'confidence'"),
        (rule("age > 5"), "unknown when age is missing; say what happens then, with if_missing"),
        (rule("amount / count > 5"), "unknown when a divisor is zero"),
        (rule("age > 5", "if_missing: maybe"), "`if_missing: match` or"),
        (rule("card in @absent"), "add lists/absent.txt"),
        (rule("(" * 70 + "amount > 1" + ")" * 70), "past the limit of 64"),
        (rule("!" * 5000 + "(amount > 1)"), "past the limit of 64"),
        (rule("true") * 2, "name is empty or taken"),
        (rule("true", ", force blok"), "'blok' is not an action; did you mean 'block'"),
        (rule("true", ", set amount = 1"), "amount is a feature"),
        (
            "rule a { when: true then: set x = 1 } rule b { when: true then: set x = 'y' }",
            "one type",
        ),
        (
            "rule a { when: y then: set x = true } rule b { when: x then: set y = true }",
            "break the cycle",
        ),
    ],
)
def test_an_invalid_rule_fails_to_load_with_a_helpful_message(load, text, message):
    with pytest.raises(BundleError) as caught:
        load(features=FEATURES, rules=text)
    assert message in str(caught.value)


def test_the_limit_on_rules(load):
    with pytest.raises(BundleError, match="more than 1 rules"):
        load({"max_rules": 1}, rules=rule("true") + rule("true").replace("rule r", "rule s"))


def test_set_names_can_be_read_in_any_order_and_the_highest_priority_wins(load):
    runtime = load(
        rules="""
        rule high { when: risk == "HIGH" then: force review }
        rule other { when: risk != "HIGH" then: add flag other }
        rule unset { when: missing(risk) then: add flag unset }
        rule a { when: amount > 1 then: set risk = "LOW" }
        rule b { when: amount > 2 then: set risk = "HIGH" }
        rule c { when: amount > 3 then: set risk = "HIGH" priority: 1 }"""
    )
    assert [d.rules for d in runtime.decide_many([[1], [3], [4]])] == [
        ("other", "unset"),
        ("other", "a", "b"),
        ("high", "a", "b", "c"),
    ]


def test_list_files(load):
    files = {
        "lists/cards.txt": "# stolen\n\n" + "".join(f" c{n}\r\n" for n in range(100_000)),
        "lists/amounts.txt": "\n".join(map(str, range(1000, 3000, 2))),
        "words.txt": "#win\nfree money",
    }
    rules = """
        rule card { when: card in @cards then: add flag x }
        rule amount { when: amount in @amounts then: add flag x }
        rule word { when: contains_any(note, @words) then: add flag x }"""
    runtime = load(features=FEATURES, rules=rules, files=files)
    hit = runtime.decide({"amount": 2998, "card": "c99999", "note": "you #win"})
    miss = runtime.decide({"amount": 2997, "card": "# stolen", "note": "free"})
    assert (hit.rules, miss.rules) == (("card", "amount", "word"), ())
    files["lists/amounts.txt"] += "\n5"
    assert load(features=FEATURES, rules=rules, files=files).digest != runtime.digest
    files["lists/amounts.txt"] += "\nfive"
    with pytest.raises(BundleError, match=r"lists/amounts\.txt:1002 has 'five'"):
        load(features=FEATURES, rules=rules, files=files)


def test_names_in_any_script(load):
    runtime = load(
        features=[feature("राशि")],
        actions=["放行", "拦截", "人工 审核"],
        model={"classes": ["放行", "拦截"]},
        rules='rule 大额 { when: राशि > 5 then: force "人工 审核", add flag ตรวจสอบ }',
    )
    decision = runtime.decide({"राशि": 6})
    assert (decision.action, decision.rules, decision.flags) == (
        "人工 审核",
        ("大额",),
        ("ตรวจสอบ",),
    )


@pytest.mark.parametrize(
    "when",
    [
        "amount > 5 && amount < 3",
        "count < 0",
        'country == "CN" && country == "DE"',
        'channel == "a" && channel == "b"',
        "missing(amount)",
        'risk == "HIHG"',
        "never",
        "1 > 2",
    ],
)
def test_a_rule_that_cannot_match_is_pruned_and_reported(load, caplog, when):
    setters = """
        rule a { when: amount > 0 then: set risk = "HIGH" }
        rule dead { when: false then: set never = true }\n"""
    runtime = load(features=FEATURES, rules=setters + rule(when))
    assert [r.name for r in runtime._current().policy.never_match] == ["dead", "r"]
    assert "rules.laya:4: rule r can never match" in caplog.text


def test_equal_expressions_are_computed_once(load):
    rules = "".join(
        f"rule r{n} {{ when: amount * count > {n} then: add flag x }}" for n in range(200)
    )
    code = load(features=FEATURES, rules=rules)._current().policy.program._match.args[0]
    assert code[:, 0].tolist().count(kernels.MULTIPLY) == 1
    assert len(code) < 10
