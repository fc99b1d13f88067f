"""The trace's lines, against msgspec's encoding of the decisions and records that callers had."""

import datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import Runtime
from shared_core.audit import chain
from shared_core.audit.entries import Entry
from tests.bundles import feature, linear, rule_only, write

FEATURES = [
    feature("amount", max=1000),
    rule_only("country", "category", values=["DE", 'F"R'], optional=True),
    rule_only('a "note"', "text", optional=True),
    feature("order", "id"),
]
RULES = """
rule big { when: amount > 500 then: force review }
rule none { when: amount == 7 then: forbid [allow, block, review] }
"""
MODELS = {
    "classes": {},
    "labels": {"kind": "labels"},
    "scores": {"kind": "scores", "bands": [{"below": 0.5, "action": "block"}, {"action": "allow"}]},
}
RECORDS = st.fixed_dictionaries(
    {
        "amount": st.sampled_from([1.0, 7.0, 99.5, 140.0, 600.0, 2000.0]),
        "country": st.sampled_from(["DE", 'F"R', None] * 9 + ["US"]),
        'a "note"': st.none() | st.text(),
        "order": st.sampled_from(["o1", "línea\n2"]),
    }
)


@pytest.mark.parametrize("kind", MODELS)
@given(st.lists(st.lists(RECORDS, max_size=20), max_size=4))
def test_each_line_is_the_json_of_an_entry_with_the_callers_decision(tmp_path_factory, kind, calls):
    folder, expected = tmp_path_factory.mktemp("entries"), []
    parts = {"features": FEATURES, "rules": RULES, "model": MODELS[kind]}
    write(folder / "bundle", onnx=linear([[0, 0.05]], [0, -5]), **parts)
    with Runtime.load(folder / "bundle", trace_dir=folder / "trace") as runtime:
        for records in calls:
            decisions = runtime.decide_many(records, "keep")
            assert list(decisions) == [decisions[row] for row in range(len(records))]
            expected += zip(records, decisions, strict=True)

    files = (folder / "trace").glob(chain.PATTERN)
    lines = [chain.split(line)[0] for file in files for line in file.read_bytes().splitlines(True)]
    for line, (record, decision) in zip(lines[1:-1], expected, strict=True):
        entry = msgspec.json.decode(line, type=Entry)
        assert msgspec.json.encode(entry) == line
        assert entry.ids | entry.inputs == record
        assert datetime.datetime.fromisoformat(entry.time).tzinfo == datetime.UTC
        fields = decision.to_dict()
        assert bool(fields.pop("error")) == bool(entry.error)
        assert fields == {name: getattr(entry, name) for name in fields}
