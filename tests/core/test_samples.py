"""Files that users stored with one release open in every later one. Never rewrite the samples."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

from laya_plugins import Decision, Explanation, InvalidInput, LayaClassifier, Runtime
from shared_core.api.settings import Settings
from shared_core.bundle.folder import Folder
from shared_core.bundle.self_test import read_known_answers
from shared_core.bundle.statistics import read_statistics
from shared_core.pipeline.profiles import Machine, with_profile
from tests import commands
from tests.bundles import SAMPLES


def test_a_bundle_of_format_1_still_loads():
    records = [{"amount": 150, "country": country} for country in ("DE", "US")]
    records.append({"amount": 1, "country": "DE", "card_id": "c13"})
    decisions = Runtime.load(SAMPLES / "bundle-format-1").decide_many(records)
    assert decisions.actions == ["allow", "block", "block"]
    assert decisions.sources == ["model", "model", "rule"]
    assert read_statistics(Folder(SAMPLES / "bundle-format-1")).features["amount"].quantiles


def test_a_self_test_and_a_vectorizer_of_format_1_still_load():
    """The expected values come from the original CatBoost pipeline. Oslo is an unseen category."""
    texts = {"Oslo": "thanks", "Ulm": "thanks", "Kiel": "A refund!"}
    runtime = Runtime.load(SAMPLES / "packed-format-1")
    decisions = runtime.decide_many([{"amount": 5, "city": c, "note": t} for c, t in texts.items()])
    assert decisions.actions == ["block", "allow", "block"]
    assert decisions.probabilities[:, 1] == pytest.approx([0.949785, 0.029632, 0.974167], abs=1e-5)
    assert len(read_known_answers(Folder(SAMPLES / "packed-format-1")).records) == 32


def test_a_profile_of_format_1_still_applies(tmp_path):
    machine = Machine.here(Settings())
    shutil.copy(SAMPLES / "profile-format-1.json", tmp_path / machine.file)
    model = json.loads((tmp_path / machine.file).read_text())["model"]
    tuned = with_profile(Settings(profiles=str(tmp_path)), SAMPLES, model)
    assert (tuned.rungs[0], tuned.threads, tuned.batch_rows) == ("compiled", 1, 32)


def test_a_trace_of_format_1_still_verifies(monkeypatch):
    """This also pins how digests are computed, because a trace finds its bundle by digest."""
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_KEY", "the key of the sample")
    report = commands.report("audit", "verify", SAMPLES / "trace-format-1")
    assert (report["passed"], report["unsealed"], report["decided_again"]["same"]) == (True, 0, 3)


def test_encrypted_values_of_format_1_still_open(monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_ENCRYPTION_KEY", "the encryption key of the sample")
    report = commands.report("audit", "verify", SAMPLES / "trace-keys-format-1")
    assert (report["passed"], report["erased"], report["decided_again"]["same"]) == (True, 1, 1)


def test_a_trace_with_live_entries_and_a_shadow_still_verifies_and_exports(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_KEY", "the key of the sample")
    report = commands.report("audit", "verify", trace := SAMPLES / "trace-fleet-format-1")
    assert report["passed"]
    assert (report["list_changes"], report["decided_again"]["same"]) == (2, 4)
    assert commands.run("audit", "export", trace, "--out", tmp_path / "out.csv").exit_code == 0
    table = pd.read_csv(tmp_path / "out.csv")
    assert table.shadow_version.tolist() == ["v2", "v2"]
    assert table.decision_score_1.tolist() == pytest.approx([0.570922, 0.660136])
    assert len(commands.run("audit", "find", trace, "checkout-7").stdout.splitlines()) == 2


def test_reasons_of_format_1_are_those_that_xgboost_gave():
    record, expected = json.loads((SAMPLES / "reasons-format-1/expected.json").read_text())
    reasons = Runtime.load(SAMPLES / "reasons-format-1").decide(record, reasons=4).reasons
    assert dict(reasons) == pytest.approx(expected, abs=1e-4)


def test_a_snapshot_of_format_1_still_gives_cache_hits(tmp_path):
    """This also pins how a record's cache key is computed."""
    shutil.copy(SAMPLES / "snapshot-format-1.npz", tmp_path / "payments.npz")
    runtime = Runtime.load(SAMPLES / "bundle-format-1", snapshot_dir=tmp_path)
    decision = runtime.decide({"amount": 150, "country": "US"})
    assert (decision.action, decision.source) == ("block", "exact")


def unpickled(name):
    return pickle.loads((SAMPLES / f"pickles-5216ed1/{name}.pickle").read_bytes())


def test_pickled_decisions_and_errors_still_load():
    decision, explanation = unpickled("decision"), unpickled("explanation")
    assert (type(decision), type(explanation)) == (Decision, Explanation)
    assert decision.probabilities == explanation.probabilities == {"allow": 0.0, "block": 1.0}
    assert decision.digest == Runtime.load(SAMPLES / "bundle-format-1").digest
    assert "amount: 150 -> 100 gives allow" in str(explanation)
    assert unpickled("decisions").actions == ["block", "allow"]
    with pytest.raises(InvalidInput, match=r"^\[InvalidInput\] row 0: field 'amount' is missing"):
        raise unpickled("error")


def test_a_pickled_classifier_still_predicts():
    classifier = unpickled("classifier")
    assert type(classifier) is LayaClassifier
    assert (classifier.model_version, classifier.max_disagreement) == ("v7", 0.02)
    assert classifier.predict(np.array([[1], [500]], np.float32)).tolist() == [0, 1]
