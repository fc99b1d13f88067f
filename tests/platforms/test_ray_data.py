import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from laya_plugins import BundleError, InvalidInput, Runtime
from laya_plugins.deploy.serve.ray import local_environment
from ray_deployment import batch, batch_predictor
from tests.bundles import AMOUNT, feature, rule_only
from tests.core.stages.test_windows import PARTS
from tests.platforms.servers import EXAMPLES


def test_two_nodes_give_the_answers_of_decide_many(bundle, tmp_path):
    folder = bundle(
        features=[AMOUNT | {"min": 0}, feature("order", "id"), rule_only("country", "category")],
        rules='rule embargo { when: country == "KP" then: force review, add flag embargo }',
    )
    random = np.random.default_rng(0)
    amounts, countries = random.uniform(-2, 200, 30_000), random.choice(["DE", "KP"], 30_000)
    table = pyarrow.table({"order": range(30_000), "amount": amounts, "country": countries})
    (records := tmp_path / "records").mkdir()
    for part in range(6):
        pyarrow.parquet.write_table(table.slice(5000 * part, 5000), records / f"{part}.parquet")
    expected = Runtime.load(folder).decide_many(table, "keep")

    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        environment = os.environ | local_environment(Path(short))
        environment |= {"RAY_TMPDIR": short, "PYTHONPATH": str(EXAMPLES)}
        script = Path(__file__).with_name("ray_data_job.py")
        arguments = [sys.executable, script, folder, records, tmp_path / "decisions", tmp_path]
        subprocess.run(arguments, env=environment, check=True, timeout=1200)

    decided = pyarrow.parquet.read_table(tmp_path / "decisions").sort_by("order")
    assert decided.select(table.column_names) == table
    assert decided["decision_action"].to_pylist() == expected.actions
    assert decided["decision_flags"].to_pylist() == [list(d.flags) for d in expected]
    assert decided["decision_error"].is_valid().to_pylist() == (amounts < 0).tolist()
    scores = decided["decision_score_block"].to_numpy()
    assert np.array_equal(scores, expected.probabilities[:, 1], equal_nan=True)
    on_second_node = json.loads((tmp_path / "actions.json").read_text())
    assert [on_second_node[str(order)] for order in range(30_000)] == expected.actions


def test_what_cannot_be_decided_rightly_is_refused(bundle, monkeypatch):
    monkeypatch.setattr(batch, "limit_to_assigned_gpus", dict)  # it would start Ray
    with pytest.raises(BundleError, match="in no fixed order"):
        batch_predictor(bundle(**PARTS))()
    predict = batch_predictor(bundle())()
    assert len(predict(pyarrow.table({"amount": pyarrow.array([], "double")}))) == 0
    with pytest.raises(InvalidInput, match="already has a column 'decision_id'"):
        predict(predict({"amount": np.ones(2)}))
