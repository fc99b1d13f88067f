"""Learning from a trace, and erasing from it: exports, shadow decisions and encrypted values."""

import errno
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import special

from laya_plugins import Runtime, Unavailable
from tests.bundles import AMOUNT, feature, rule_only, write
from tests.commands import report, run
from tests.tools.analysis.test_audit import entries, files, verify
from tests.waiting import until

SECRET = "LAYA_PLUGINS_TRACE_ENCRYPTION_KEY"
PRIVATE = [
    AMOUNT | {"sensitive": True},
    feature("person", "id", sensitive=True),
    feature("order", "id"),
    {
        "name": "spent",
        "type": "sum",
        "of": "amount",
        "by": "person",
        "id": "order",
        "window": "1h",
        "model": False,
    },
]
PEOPLE = [
    {"amount": amount, "person": person, "order": f"o{n}"}
    for n, (amount, person) in enumerate(
        [(123.4375, "Ada-1815"), (77.8125, "鲍勃"), (55.5625, "Ada-1815")]
    )
]


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


def exported(trace, name, *options):
    result = run("audit", "export", trace, "--out", out := trace.parent / name, *options)
    assert result.exit_code == 0, result.exception
    return pd.read_csv(out) if name.endswith("csv") else pd.read_parquet(out)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_export_has_features_outcomes_and_the_scores_of_forced_records(bundle, trace, name):
    features = [
        AMOUNT,
        feature("order", "id"),
        rule_only("note", "text", optional=True),
        rule_only("new", "bool"),
        PRIVATE[3] | {"by": "new", "id": "order"},
    ]
    folder = bundle(features=features, rules="rule vip { when: amount > 130 then: force allow }")
    frame = pd.DataFrame(
        {
            "amount": [90.0, 110.0, 140.0],
            "order": list("acb"),
            "note": [None, "=1+1", "退款"],
            "new": True,
        }
    )
    with Runtime.load(folder, trace_dir=trace, trace_forced_share=1) as runtime:
        runtime.decide_many([*frame.to_dict("records"), {}], errors="keep")
    (trace.parent / "late.csv").write_text("order,fraud\nb,yes\n")
    table = exported(
        trace, name, "--outcomes", trace.parent / "late.csv", "--id", "order", "--label", "fraud"
    )
    assert table[["amount", "order", "new"]].to_dict("list") == frame.drop(columns="note").to_dict(
        "list"
    )
    assert table.note.tolist()[1:] == ["'=1+1" if name.endswith("csv") else "=1+1", "退款"]
    assert (table.spent.tolist(), table.fraud.fillna("").tolist()) == (
        [90, 200, 340],
        ["", "", "yes"],
    )
    assert table.decision_action.tolist() == ["allow", "block", "allow"]
    np.testing.assert_allclose(
        table.decision_score_block, special.expit(0.05 * frame.amount - 5), 1e-5
    )
    assert verify(trace)["decided_again"] == {"same": 3, "invalid": 1}


def test_shadow_decisions_are_traced_beside_the_served_ones(tmp_path, trace):
    strict = write(
        tmp_path / "v2", version="v2", rules="rule big { when: amount > 50 then: force block }"
    )
    with Runtime.load(write(tmp_path / "v1"), trace_dir=trace, candidate=strict) as runtime:
        served = runtime.decide_many([{"amount": amount} for amount in (10, 60, 200)])
        until(lambda: runtime.stats()["rollout"]["compared"] == 3)
    shadows = {e["shadow_of"]: e["action"] for e in entries(trace) if "shadow_of" in e}
    assert [shadows[decision.id] for decision in served] == ["allow", "block", "block"]
    table = exported(trace, "out.parquet")
    assert table.decision_action.tolist() == served.actions == ["allow", "allow", "block"]
    assert table.shadow_action.tolist() == ["allow", "block", "block"]
    assert verify(trace)["decided_again"] == {"same": 6}


@pytest.fixture
def private(bundle, trace, monkeypatch):
    monkeypatch.setenv(SECRET, "an encryption key of enough length")
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_KEY", "a key of enough length")
    return bundle(
        features=PRIVATE,
        rules="rule much { when: spent > 150 if_missing: skip then: force review }",
    )


def test_the_key_holder_can_verify_and_explain(private, trace, monkeypatch):
    with Runtime.load(private, trace_dir=trace) as runtime:
        assert runtime.decide_many(PEOPLE).actions == ["block", "allow", "review"]
    for entry in entries(trace):
        assert (entry["inputs"], entry["ids"]["person"], entry["counts"]) == (
            {"amount": None},
            None,
            {},
        )
    assert verify(trace)["decided_again"] == {"same": 3}
    assert "amount = 77.8125" in run("audit", "find", trace, "鲍勃", "--explain").stdout
    for key, note in (
        ("another key, also of enough length", "is not the key"),
        ("", f"set {SECRET}"),
    ):
        monkeypatch.setenv(SECRET, key)
        result = verify(trace)
        assert (result["passed"], result["decided_again"]) == (True, {"redacted": 3})
        assert note in result["notes"][0]["what"]
        assert not report("audit", "erase", trace, "Ada-1815")["passed"]


def test_erased_values_cannot_be_read_from_anything_that_is_kept(private, trace, tmp_path):
    with Runtime.load(private, trace_dir=trace, snapshot_dir=tmp_path / "snapshots") as runtime:
        runtime.decide_many(PEOPLE)
        until(lambda: files(trace) and len(files(trace)[0].read_bytes().splitlines()) == 4)
        backup = shutil.copy(files(trace)[0], tmp_path / "copy")
        assert report("audit", "erase", trace, "Ada-1815")["erased"] == 2
        runtime.decide(PEOPLE[1])  # the writer goes on, in the same file of keys
    assert files(trace)[0].read_bytes().startswith(backup.read_bytes())
    result = verify(trace)
    assert (result["passed"], result["erased"]) == (True, 2)
    assert result["decided_again"] == {"same": 2, "erased": 2}

    table = exported(trace, "out.csv")
    assert table.person.fillna("").tolist() == ["", "鲍勃", "", "鲍勃"]
    assert table.amount.isna().tolist() == table.spent.isna().tolist() == [True, False] * 2
    assert json.loads(run("audit", "find", trace, "o0").stdout)["inputs"] == {"amount": None}
    assert run("audit", "find", trace, "Ada-1815").exit_code == 1
    salts = np.frombuffer(next((trace / "keys").iterdir()).read_bytes(), np.uint8).reshape(-1, 32)
    assert salts.any(axis=1).tolist() == [True, False, True, False, True]
    kept = b"".join(path.read_bytes() for path in trace.rglob("*") if path.is_file())
    assert not any(text in kept for text in (b"Ada-1815", b"123.4375", b"55.5625", b"179.0"))
    assert not (tmp_path / "snapshots/payments.npz").exists()


def test_values_that_were_never_encrypted_are_not_said_to_be_erased(bundle, trace):
    with Runtime.load(bundle(features=PRIVATE), trace_dir=trace) as runtime:
        runtime.decide_many(PEOPLE)
    result = report("audit", "erase", trace, "o1")
    assert (result["passed"], result["erased"], result["not_encrypted"]) == (False, 0, 1)


def test_keys_that_cannot_be_written_lose_no_decision(private, trace, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def is_refused():
        try:
            answered.append(runtime.decide(PEOPLE[1]))
        except Unavailable:
            return True

    answered = []
    with Runtime.load(private, trace_dir=trace) as runtime, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        until(is_refused)
    assert verify(trace)["decided_again"] == {"same": len(answered)}


def test_a_shadow_does_not_reveal_what_the_served_bundle_hides(tmp_path, trace, caplog):
    served = write(tmp_path / "v1", features=[AMOUNT | {"sensitive": True}])
    candidate = write(tmp_path / "v2", version="v2")
    with Runtime.load(served, trace_dir=trace, candidate=candidate) as runtime:
        runtime.decide({"amount": 7})
        until(lambda: runtime.stats()["rollout"]["compared"])
    assert [entry["inputs"] for entry in entries(trace)] == [{"amount": None}]
    assert "does not mark amount as sensitive" in caplog.text


@pytest.mark.parametrize(("label", "default", "dtype"), [("TRUE", "false", bool), ("1", "0", int)])
def test_exported_labels_keep_their_type(bundle, trace, label, default, dtype):
    with Runtime.load(bundle(), trace_dir=trace) as runtime:
        first, _ = runtime.decide_many([{"amount": 1}] * 2)
    (late := trace.parent / "late.csv").write_text(f"id,bad\n{first.id},{label}\n")
    options = "--outcomes", late, "--id", "id", "--label", "bad", "--default-label", default
    labels = exported(trace, "out.parquet", *options).bad
    assert (labels.tolist(), labels.dtype) == ([1, 0], dtype)
