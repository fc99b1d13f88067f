"""The learned cache in the tools: `pack --teach`, `replay`, `audit verify` and `LayaClassifier`."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

from laya_plugins import LayaClassifier, LayaError, Runtime, pack
from laya_plugins.analysis import replay
from shared_core.bundle.manifest import CacheSection
from tests.commands import report, run
from tests.texts import TOPICS, Topics, tickets

FACTORY = "tests.texts:Topics"
FRESH = [{"text": text} for text in tickets(256, seed=1)[0]]


@pytest.fixture(autouse=True)
def _factory(monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_MODEL", FACTORY)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    root = tmp_path_factory.mktemp("taught")
    pd.DataFrame({"text": tickets(3000)[0]}).to_csv(file := root / "texts.csv", index=False)
    options = "--classes", ",".join(TOPICS), "--data", file, "--teach", file
    assert run("pack", FACTORY, *options, "--out", root / "m").exit_code == 0
    with (root / "m/laya.toml").open("a") as manifest:
        manifest.write("max_disagreement = 0.01\nseed = 0\n")
    return root / "m"


def test_a_taught_bundle_starts_warm_and_its_trace_verifies(taught, tmp_path):
    with Runtime.load(taught, trace_dir=tmp_path) as runtime:
        hits = runtime.decide_many(FRESH).sources.count("learned")
    assert hits > 128
    verified = report("audit", "verify", tmp_path)
    assert (verified["passed"], verified["decided_again"]["learned"]) == (True, hits)


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ('version = "v1"', 'version = "v2"', True),
        ('type = "text"', 'type = "text"\nmask = ["x"]', False),
    ],
)
def test_the_examples_are_tied_to_the_model(taught, tmp_path, logged, old, new, is_kept):
    manifest = shutil.copytree(taught, tmp_path / "m") / "laya.toml"
    manifest.write_text(manifest.read_text().replace(old, new))
    assert bool(Runtime.load(tmp_path / "m").stats()["cache"]["examples"]) == is_kept
    assert any("the student starts empty" in line for line in logged()) != is_kept


def test_teaching_needs_valid_records(tmp_path):
    with pytest.raises(LayaError, match=r"--teach has no record.*text"):
        pack(FACTORY, data=tickets(200)[0], teach=[{"body": "x"}], out=tmp_path / "m")
    assert not (tmp_path / "m").exists()


def test_replay_compares_the_modes(taught, tmp_path):
    pd.DataFrame({"text": tickets(1500, seed=2)[0]}).to_csv(
        file := tmp_path / "log.csv", index=False
    )
    settings = report("replay", taught, file, "--max-disagreement", 0.01)["settings"]
    *_, similar, learned = settings
    assert (similar["setting"], learned["setting"]) == ("budget 1%", "learned 1%")
    assert learned["hit_rate"] > similar["hit_rate"] + 0.1
    assert learned["disagreement"] <= 0.01


@pytest.mark.parametrize(("seconds", "mode"), [((0.8, 0.5), "learned"), ((0.4, 0.5), "similar")])
def test_replay_recommends_the_mode_that_saves_most(seconds, mode):
    runs = replay.plan_runs(CacheSection(), [0.01], 0, reads_text=True)
    for cache_run, spent in zip(runs, (1, 1, 1, *seconds), strict=True):
        cache_run.seconds, cache_run.hits, cache_run.answers = spent, [True], [("a", None)]
    summary = replay.summary(runs, np.ones(1, bool), CacheSection())
    assert f'mode = "{mode}" and max_disagreement = 0.01' in summary["recommendation"]


@pytest.mark.parametrize("reference", [None, tickets(3000)[0]])
def test_a_classifier_learns_from_its_calls_or_from_its_reference(reference):
    options = {"max_disagreement": 0.01, "bypass": "never", "random_state": 0}
    cached = LayaClassifier(
        Topics(), model_version="1", mode="learned", reference=reference, **options
    )
    cached = pickle.loads(pickle.dumps(cached))
    stream = tickets(500 if reference else 4000, seed=1)[0]
    predicted = np.concatenate(
        [cached.predict(stream[n : n + 50]) for n in range(0, len(stream), 50)]
    )
    assert np.mean(predicted != Topics().predict_proba(stream).argmax(axis=1)) <= 0.01
    assert cached.model.rows - len(reference or ()) < 0.6 * len(stream)


def test_a_classifier_refuses_a_student_without_a_budget():
    with pytest.raises(LayaError, match="learned hits need a budget"):
        LayaClassifier(Topics(), model_version="1", mode="learned", max_disagreement=None)
