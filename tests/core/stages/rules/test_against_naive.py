import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import BundleError, Runtime
from shared_core.stages.rules import graph, program
from tests.bundles import feature, linear, write
from tests.core.monitor.test_metrics import values
from tests.core.stages.rules import naive

FILES = {"lists/listed.txt": "\n".join(naive.LISTED)}
RECORDS = st.lists(naive.RECORD, min_size=12, max_size=20)


def rules_of(level):
    """A rule at one level sets `level<n>`, which the levels above it may read."""
    parts = (
        naive.conditions(level),
        st.sampled_from(["match", "skip"]),
        st.integers(0, 2),
        naive.NUMBER,
    )
    return st.lists(st.tuples(st.just(level), *parts), min_size=1, max_size=3)


RULES = (
    st.tuples(*map(rules_of, range(3)))
    .map(lambda levels: list(itertools.chain(*levels)))
    .flatmap(st.permutations)
)


def interpret(rules, record):
    """Return the names of the rules that match, and of those whose condition is unknown."""
    record, matched, unknown = dict(record), [], []
    for current_level in range(3):
        by_priority = sorted(enumerate(rules), key=lambda pair: -pair[1][3])
        for index, (level, (_, holds), if_missing, _, value) in by_priority:
            result = holds(record) if level == current_level else False
            unknown += [index] * (result is None)
            if result or (result is None and if_missing == "match"):
                matched.append(index)
                record.setdefault(f"level{level}", value)
    return [tuple(f"r{index}" for index in sorted(part)) for part in (matched, unknown)]


@pytest.mark.parametrize("has_tiny_limits", [False, True], ids=["as_shipped", "hoisted_and_split"])
@given(rules=RULES, records=RECORDS)
def test_compiled_rules_match_as_the_interpreter_does(
    tmp_path_factory, has_tiny_limits, rules, records
):
    text = "".join(
        f"rule r{index} {{ when: {when} if_missing: {if_missing} priority: {priority} "
        f"then: set level{level} = {value} }}\n"
        for index, (level, (when, _), if_missing, priority, value) in enumerate(rules)
    )
    folder = write(
        tmp_path_factory.mktemp("rules"), features=naive.FEATURES, rules=text, files=FILES
    )
    with pytest.MonkeyPatch.context() as patch:
        if has_tiny_limits:
            patch.setattr(graph, "MAX_TERMS", 2)
            patch.setattr(graph, "MAX_EDGES", 2)
            patch.setattr(program, "BLOCK_TERMS", 3)
        runtime = Runtime.load(folder)
    expected = [interpret(rules, record) for record in records]
    assert [[d.rules, d.unknown_rules] for d in runtime.decide_many(records)] == expected
    assert [(d := runtime.decide(records[0])).rules, d.unknown_rules] == expected[0]


@given(naive.conditions(0), RECORDS)
def test_a_rule_that_loads_without_if_missing_is_never_unknown(tmp_path_factory, when, records):
    text = f"rule r {{ when: {when[0]} then: add flag x }}"
    folder = write(
        tmp_path_factory.mktemp("rules"), features=naive.FEATURES, rules=text, files=FILES
    )
    try:
        decisions = Runtime.load(folder).decide_many(records)
    except BundleError as error:
        assert "if_missing" in str(error)  # noqa: PT017
    else:
        assert [bool(d.rules) for d in decisions] == [when[1](record) for record in records]


def test_thousands_of_rules(load):
    rng = random.Random(0)
    bounds = [(rng.random(), rng.random()) for _ in range(2500)]
    text = "".join(
        f"rule r{i} {{ when: a > {a} && b <= {b} then: add flag x }}\n"
        for i, (a, b) in enumerate(bounds)
    )
    runtime = load(
        features=[feature("a"), feature("b")], onnx=linear([[0, 0], [0, 0]], [1, 0]), rules=text
    )
    for x, y in bounds[:20]:
        expected = tuple(f"r{i}" for i, (a, b) in enumerate(bounds) if x > a and y <= b)
        assert runtime.decide([x, y]).rules == expected


def test_ten_thousand_text_rules_take_a_few_instructions_and_match_exactly(load):
    def when(number):
        negated = f' && !contains(u, "<{number + 1}>")' if number % 7 == 0 else ""
        return f'contains(u, "<{number}>"){negated}'

    text = "".join(
        f"rule r{i} {{ when: {when(i)} if_missing: skip then: add flag x }}\n"
        for i in range(10_000)
    )
    features = [feature("amount"), feature("u", "text", model=False, optional=True)]
    runtime, rng = load(features=features, rules=text), random.Random(0)
    word_sets = [{n + rng.randrange(3) for n in [rng.randrange(9990)] * 3} for _ in range(100)]
    records = [{"amount": 1, "u": "".join(f"<{n}>" for n in words)} for words in word_sets]
    assert [decision.rules for decision in runtime.decide_many(records)] == [
        tuple(f"r{n}" for n in sorted(words) if n % 7 or n + 1 not in words) for words in word_sets
    ]
    assert runtime.decide({"amount": 1}).unknown_rules == tuple(f"r{n}" for n in range(50))
    counts = values(runtime, "rule_unknown_total")
    assert (len(counts), set(counts.values())) == (10_000, {1})
    compiled = runtime._current().policy.program
    assert (compiled.registers < 50, len(compiled.probes) < 500) == (True, True)


def test_a_condition_that_would_expand_to_a_billion_terms(load):
    names = [f"f{i}" for i in range(60)]
    when = " && ".join(f"({a} || {b})" for a, b in zip(names[::2], names[1::2], strict=True))
    features = [feature("amount"), *(feature(name, "bool", model=False) for name in names)]
    runtime = load(features=features, rules=f"rule r {{ when: {when} then: force review }}")
    rows = [[1, *itertools.islice(itertools.cycle([1, 0, 0, 1]), 60)] for _ in range(2)]
    rows[1][60] = 0
    assert runtime.decide_many(rows).actions == ["review", "allow"]
