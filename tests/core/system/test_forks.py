"""A runtime that was loaded before a fork works in the child, as under Gunicorn or a `Pool`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

from tests.bundles import AMOUNT, graph, rule_only
from tests.core.system import forking
from tests.platforms import faulty
from tests.tools.analysis.test_audit import entries, verify

ROOT = Path(__file__).parents[3]


def run(program, *arguments):
    command = [sys.executable, "-m", forking.__name__, program.__name__, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
    return process.stdout


def test_the_workers_of_a_pool_trace_every_decision_and_seal_their_files(bundle, tmp_path):
    ids = json.loads(run(forking.pool, bundle(), trace := tmp_path / "trace"))
    assert len(set(ids)) == 1002
    assert sorted(entry["id"] for entry in entries(trace)) == sorted(ids)
    assert verify(trace, "--sealed")["passed"]


# Scores like `by_amount`, but adds a product of zeros big enough to make ONNX Runtime use threads.
WIDE_NETWORK = graph("""
    wide (float[N, 1] x) => (float[N, 2] p)
    <int64[2] up = {1, 512}, int64[2] square = {512, 512}, int64[2] down = {512, 2},
     float[1, 2] w = {0, 0.05}, float[2] b = {0, -5}>
    {
        w1 = ConstantOfShape(up)  w2 = ConstantOfShape(square)  w3 = ConstantOfShape(down)
        h1 = MatMul(x, w1)  h2 = MatMul(h1, w2)  zeros = MatMul(h2, w3)
        linear = Gemm(x, w, b)  z = Add(linear, zeros)  p = Softmax(z)
    }""")


def forest():
    amounts = np.arange(200, dtype=np.float32)[:, None]
    model = RandomForestClassifier(5, random_state=0).fit(amounts, amounts[:, 0] > 100)
    return to_onnx(model, amounts[:1], options={"zipmap": False}).SerializeToString()


@pytest.mark.parametrize("model", ["onnx", "trees", "python"])
def test_a_child_decides_and_closes_whatever_other_threads_were_doing(
    bundle, tmp_path, monkeypatch, model
):
    settings = {"threads": 2, "recheck_share": 1, "trace_dir": str(tmp_path / "trace")}
    parts = {
        "features": [
            AMOUNT,
            rule_only("user", "id"),
            rule_only("event", "id"),
            {"name": "n", "type": "count", "by": "user", "id": "event"},
        ],
        "rules": "rule many { when: n[1m] > 5 if_missing: skip then: add flag many }",
        "onnx": forest() if model == "trees" else WIDE_NETWORK,
    }
    if model == "python":
        parts |= faulty.parts(tmp_path / "fault")
        monkeypatch.setenv("LAYA_PLUGINS_MODEL", f"{faulty.__name__}:load")
    run(forking.while_threads_decide, bundle(**parts), json.dumps(settings))
    assert verify(tmp_path / "trace")["passed"]


def test_a_child_follows_the_watched_folder(bundle):
    run(forking.watching, bundle())
