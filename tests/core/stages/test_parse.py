import datetime
import json
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import InvalidInput, Runtime
from shared_core.stages.parse.documents import is_too_deep
from tests.bundles import AMOUNT, by_amount, essence, feature, linear, rule_only, write

DENY = "rule deny { when: amount > 5 then: force block }"
COUNTRY = feature("ip.country", "category", values=["CN", "DE"])


def seen_by_model(runtime, record):
    """Return a record's encoding, recovered through a model whose logits equal its inputs."""
    probabilities = np.array(list(runtime.decide(record).probabilities.values()))
    return np.log(probabilities[1:] / probabilities[0]).round(3).tolist()


def identity_model(width):
    classes = [f"c{i}" for i in range(width + 1)]
    weights = np.hstack([np.zeros((width, 1)), np.eye(width)])
    return {
        "onnx": linear(weights, np.zeros(width + 1)),
        "model": {"classes": classes},
        "actions": None,
    }


def test_encoding_follows_the_manifest(load):
    runtime = load(
        features=[
            feature("amount", mean=100, std=50),
            feature("order", "id"),
            COUNTRY,
            feature("new", "bool"),
            feature("at", "time"),
            feature("size", "category", values=["S", "M", "L"], encoding="ordinal"),
            rule_only("note", "text"),
            feature("embedding", "vector", size=2),
        ],
        **identity_model(7),
    )
    record = {"amount": 200, "order": 7, "ip": {"country": "DE"}, "new": True, "at": "2026-01-01"}
    record |= {"size": "L", "note": "", "embedding": [0.5, -1]}
    assert seen_by_model(runtime, record) == [2, 0, 1, 1, 2, 0.5, -1]


def test_order_and_extra_fields_do_not_matter(load):
    runtime = load(features=[AMOUNT, COUNTRY], onnx=by_amount(3))
    plain = runtime.decide({"amount": 120, "ip": {"country": "DE"}})
    shuffled = runtime.decide({"ip.country": "DE", "debug_info": {"x": [1]}, "amount": 120})
    assert essence(plain) == essence(shuffled)


@pytest.mark.parametrize("record", [{}, *({"amount": v} for v in (None, np.nan, "", pd.NA, "nan"))])
def test_missing_follows_the_schema(load, record):
    with pytest.raises(InvalidInput, match="row 0: field 'amount' is missing; expected a finite"):
        load(rules=DENY).decide(record)
    assert load(rules=DENY, features=[AMOUNT | {"default": 9}]).decide(record).rules == ("deny",)


@pytest.mark.parametrize("value", ["9", " 9.0 ", np.float32(9), np.int8(9), Decimal(9), 9])
def test_numbers_of_any_kind_match(load, value):
    assert load(rules=DENY).decide({"amount": value}).rules == ("deny",)


def test_rules_see_float64(load):
    runtime = load(rules="rule r { when: amount > 16777216 then: force review }")
    assert runtime.decide_many([{"amount": 16777216}, {"amount": 16777217}]).actions == [
        "block",
        "review",
    ]


@pytest.mark.parametrize(
    "value", [np.inf, "-inf", "1_0", "12 EUR", True, [1], {}, 10**400, -1, 1001]
)
def test_the_error_for_an_invalid_number_names_the_row_and_field(load, value):
    runtime = load(features=[AMOUNT | {"min": 0, "max": 1000}])
    message = "row 1: field 'amount' is .+; expected a number, at least 0 and at most 1000"
    with pytest.raises(InvalidInput, match=message):
        runtime.decide_many([{"amount": 1}, {"amount": value}])


def test_an_optional_feature_reaches_the_model_as_nan(load):
    runtime = load(
        features=[AMOUNT, COUNTRY | {"optional": True}],
        onnx=by_amount(3),
        fallback_actions=["review"],
    )
    assert runtime.decide({"amount": 1}).source == "fallback"  # this model gives NaN for NaN


def test_categories_fold_and_unlisted_ones_are_flagged(load):
    rules = 'rule kp { when: ip.country == "KP" then: add flag kp }'
    runtime = load(features=[COUNTRY], rules=rules, **identity_model(2))
    assert seen_by_model(runtime, {"ip.country": " de "}) == [0, 1]
    assert runtime.decide({"ip.country": " de "}).flags == ()
    assert seen_by_model(runtime, {"ip.country": "KP"}) == [0, 0]
    assert runtime.decide({"ip.country": "kp "}).flags == ("kp", "unlisted:ip.country")


def test_a_value_that_folds_to_two_listed_values_is_unlisted(load):
    runtime = load(features=[feature("unit", "category", values=["mW", "MW"])], **identity_model(2))
    assert [seen_by_model(runtime, {"unit": v}) for v in ("mW", "MW", "mw")] == [
        [1, 0],
        [0, 1],
        [0, 0],
    ]


@pytest.mark.parametrize("values", [[-1, 1], ["-1", "1"]])
@pytest.mark.parametrize("value", [1, 1.0, "1", "1.0", np.int64(1)])
def test_coded_categories(load, values, value):
    runtime = load(features=[feature("code", "category", values=values)], **identity_model(2))
    assert seen_by_model(runtime, {"code": value}) == [0, 1]


def test_a_dotted_field_is_found_in_any_nesting_or_raises(load):
    features = [AMOUNT, rule_only("a.b.c", default=0), feature("card", "id", default="x")]
    rules = """rule deep { when: a.b.c > 5 then: add flag x }
        rule card { when: card == 7 then: add flag x }"""
    runtime = load(features=features, rules=rules)
    for part in ({"a": {"b.c": 9}}, {"a.b": {"c": 9}}, {"a": "text", "a.b.c": 9}):
        assert runtime.decide({"amount": 1, "card": " 7.0"} | part).rules == ("deep", "card")
    for part in ({"a": 9}, {"a": {"b": [{"c": 9}]}}):
        with pytest.raises(InvalidInput, match="expected an object that holds"):
            runtime.decide({"amount": 1} | part)


def test_nested_and_dotted_keys_must_agree(load):
    runtime = load(features=[COUNTRY], **identity_model(2))
    assert seen_by_model(runtime, {"ip.country": "de", "ip": {"country": "DE"}}) == [0, 1]
    with pytest.raises(InvalidInput, match="'CN' as a dotted key and 'DE' when nested"):
        runtime.decide({"ip.country": "CN", "ip": {"country": "DE"}})


@pytest.mark.parametrize(
    "value",
    [
        "2026-03-01T12:00:00Z",
        "2026-03-01 13:00+01:00",
        1772366400,
        "1772366400",
        "20260301T12",
        datetime.datetime(2026, 3, 1, 12),
        np.datetime64("2026-03-01T12:00"),
        pd.Timestamp("2026-03-01T12:00Z"),
    ],
)
def test_times(load, value):
    rules = 'rule noon { when: at == "2026-03-01T12:00Z" then: add flag x }'
    runtime = load(features=[AMOUNT, feature("at", "time")], rules=rules)
    assert runtime.decide({"amount": 1, "at": value}).rules == ("noon",)


@pytest.mark.parametrize("value", [[1], [1, 2, 3], [1, None], [1, np.inf], [[1], [2]], "ab", 3])
def test_an_invalid_vector(load, value):
    with pytest.raises(InvalidInput, match="expected a list of 2 finite numbers"):
        load(features=[feature("v", "vector", size=2)], **identity_model(2)).decide({"v": value})


def test_every_form_of_input_agrees(load):
    runtime = load(features=[AMOUNT, feature("new", "bool", default=False)], onnx=by_amount(2))
    records = [{"amount": 50.0, "new": True}, {"amount": 150.0, "new": None}]
    array = np.array([[50, 1], [150, np.nan]])
    expected = list(map(essence, runtime.decide_many(records)))
    forms = [pd.DataFrame(records)[["new", "amount"]], array, array.astype("f4"), array.tolist()]
    forms += [
        iter(records),
        map(MappingProxyType, records),
        [json.dumps(r).encode() for r in records],
    ]
    forms += [
        pd.DataFrame(records)[["new", "amount"]].itertuples(),
        np.ma.masked_equal([[50, 1], [150, 7]], 7),
    ]
    for form in forms:
        assert list(map(essence, runtime.decide_many(form))) == expected
    for record in (array[0], [50, 1], pd.DataFrame(records).iloc[0]):
        assert essence(runtime.decide(record)) == expected[0]
    assert np.isnan(array[1, 1]), "the caller's array is not written to"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((2, 3)), r"shape \[2, 3\]; expected \[rows, 1\]"),
        (np.array([["a"]]), "an array of numbers"),
        ({"amount": 1}, "expected records"),
        ([{"amount": 1}, 7], "row 1: got 7; expected an object"),
        ([b"{"], "not valid JSON"),
        ([b'{"amount": "\xff"}'], "not valid JSON"),
        ([b'{"amount": 1, "x": ' + b"[" * 32 + b"]" * 32 + b"}"], "deeper than 32"),
    ],
)
def test_input_of_the_wrong_form(load, data, message):
    with pytest.raises(InvalidInput, match=message):
        load().decide_many(data)


def test_a_long_text_is_refused_and_not_echoed(load):
    runtime = load({"max_text_chars": 500}, features=[AMOUNT, rule_only("note", "text")])
    with pytest.raises(InvalidInput, match="at most 500 characters") as caught:
        runtime.decide({"amount": 1, "note": "x\n" * 300})
    assert len(str(caught.value)) < 200
    assert "\n" not in str(caught.value)


JSON = st.recursive(
    st.text('[]{}"\\a', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('["', max_size=2), inner, max_size=3)
    ),
)


@given(JSON, st.integers(0, 4))
def test_depth_ignores_brackets_in_strings(document, limit):
    def depth(value):
        items = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, items), default=0)

    assert is_too_deep(json.dumps(document).encode(), limit) == (depth(document) > limit)


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    features = [
        AMOUNT | {"default": 1},
        rule_only("ip.country", "category", values=["DE", "1"], optional=True),
        rule_only("ip.new", "bool", optional=True),
        rule_only("note", "text", default="none"),
        feature("order", "id", optional=True),
        feature("at", "time", optional=True),
        rule_only("v", "vector", size=2, optional=True),
    ]
    return Runtime.load(write(tmp_path_factory.mktemp("all"), features=features))._current().parser


ANY_VALUE = st.sampled_from(
    [None, "", " ", "de", "DE", "1", 1, 0.5, True, [1, 2], "2026-01-01T00:00:00Z"]
)
RECORD = st.dictionaries(
    st.sampled_from(["amount", "ip.country", "ip.new", "note", "order", "at", "v", "ip"]),
    ANY_VALUE | st.dictionaries(st.sampled_from(["country", "new"]), ANY_VALUE),
    max_size=3,
)


@given(st.lists(RECORD, min_size=1, max_size=12), st.booleans())
def test_the_msgspec_reader_agrees_with_the_python_reader(parser, records, as_json):
    def read():
        batch = parser.records([json.dumps(r).encode() for r in records] if as_json else records)
        valid = [row for row in range(len(records)) if row not in batch.problems]
        strings = [f.strings_in(batch) for f in parser.fields.values() if not f.numeric]
        return (
            batch.problems,
            batch.values[valid].tobytes(),
            [[s[r] for r in valid] for s in strings],
        )

    typed = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parser._reader, "_decoders", [])
        assert read() == typed
