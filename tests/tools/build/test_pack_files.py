"""Tests of packing saved models: native library formats, skops files and MLflow folders."""

import json
import os
import re
import shlex
import struct
import subprocess
import textwrap

import catboost
import joblib
import lightgbm
import pytest
import skops.io
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import KNNImputer
from sklearn.preprocessing import FunctionTransformer, SplineTransformer

from laya_plugins import LayaError, Runtime, pack
from shared_core.api import extras
from tests.platforms.servers import PROGRAM
from tests.tools.build.test_pack_parity import (
    CATBOOST,
    LIGHTGBM,
    NUMBERS,
    TREES,
    assert_same,
    encoded,
    forest,
    table,
)

pytestmark = pytest.mark.filterwarnings("ignore")

FRAME, Y, FRESH = table()


FOCAL = "Focal:focal_alpha=0.3;focal_gamma=2"


@pytest.mark.parametrize(
    ("flavour", "model", "options"),
    [
        ("sklearn", forest(), {"serialization_format": "cloudpickle"}),
        ("sklearn", forest(), {"serialization_format": "skops"}),
        ("xgboost", xgboost.XGBClassifier(**TREES), {}),
        ("lightgbm", lightgbm.LGBMClassifier(**LIGHTGBM), {"serialization_format": "cloudpickle"}),
        ("catboost", catboost.CatBoostClassifier(**CATBOOST), {}),
        ("catboost", catboost.CatBoostClassifier(**CATBOOST, loss_function=FOCAL), {}),
    ],
)
def test_an_mlflow_folder(tmp_path, monkeypatch, flavour, model, options):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    model.fit(FRAME[NUMBERS], Y)
    if options.get("serialization_format") == "skops":
        options = options | {"skops_trusted_types": ["sklearn.tree._tree.Tree"]}
    getattr(mlflow, flavour).save_model(model, tmp_path / "saved", pip_requirements=[], **options)
    runtime = Runtime.load(pack(tmp_path / "saved", data=FRAME, out=tmp_path / "m"))
    assert_same(runtime, model, FRESH[NUMBERS])


@pytest.mark.parametrize(
    "model",
    [
        CalibratedClassifierCV(encoded(xgboost.XGBClassifier(**TREES)), method="isotonic", cv=2),
        HistGradientBoostingClassifier(max_iter=9, categorical_features=["city"]),
    ],
    ids=["calibrated", "histograms"],
)
def test_a_skops_file(tmp_path, model):
    skops.io.dump(model.fit(FRAME, Y), tmp_path / "model.skops")
    runtime = Runtime.load(pack(tmp_path / "model.skops", data=FRAME, out=tmp_path / "m"))
    assert_same(runtime, model, FRESH)


def test_a_skops_file_with_other_code_is_not_loaded(tmp_path):
    skops.io.dump(FunctionTransformer(textwrap.dedent), tmp_path / "model.skops")
    with pytest.raises(LayaError, match=r"cannot convert 'textwrap\.dedent'"):
        pack(tmp_path / "model.skops", data=FRAME, out=tmp_path / "m")


def old_binary():
    """Return the header of XGBoost's old binary format: parameters, objective and booster."""
    names = (struct.pack("<Q", len(name)) + name for name in (b"binary:logistic", b"gbtree"))
    return struct.pack("<fI", 0.5, 4).ljust(136, b"\0") + b"".join(names)


def dump():
    return json.dumps(
        lightgbm.LGBMClassifier(**LIGHTGBM).fit(FRAME[NUMBERS], Y).booster_.dump_model()
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.bin", old_binary, "XGBoost's old binary format"),
        ("model.json", lambda: dump().encode(), r"dump_model\(\).*save_model"),
        ("model.onnx", bytes, "holds no graph"),
        ("model.cbm", lambda: b"CBM1 and no more", "cannot be read"),
        ("saved/MLmodel", lambda: b"flavors: {keras: {}}", "MLflow model of the flavour 'keras'"),
        ("saved/MLmodel", lambda: b"[", "cannot be read"),
        ("saved/model.pkl", bytes, "no config.json or MLmodel"),
    ],
)
def test_a_file_that_cannot_be_packed_says_why(tmp_path, name, content, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content())
    with pytest.raises(LayaError, match=message):
        pack(tmp_path / name.partition("/")[0], data=FRAME, out=tmp_path / "m")


def test_the_error_without_tomlkit_names_the_extra_to_install(tmp_path, monkeypatch):
    find = extras.importlib.util.find_spec
    monkeypatch.setattr(
        extras.importlib.util, "find_spec", lambda name: None if name == "tomlkit" else find(name)
    )
    with pytest.raises(extras.MissingExtraError, match=r"tomlkit.*\.\[pack\]"):
        pack(forest(), data=FRAME, out=tmp_path / "m")


def test_the_commands_in_a_refusal_work(tmp_path):
    model = encoded(KNNImputer(), SplineTransformer(), forest()).fit(FRAME, Y)
    joblib.dump(model, tmp_path / "my model.joblib")
    FRAME[:200].assign(truth=Y[:200]).to_csv(tmp_path / "sample.csv", index=False)
    FRESH.to_csv(tmp_path / "fresh.csv", index=False)

    def run(*arguments, **variables):
        options = {"cwd": tmp_path, "env": os.environ | variables, "text": True}
        return subprocess.run([PROGRAM, *arguments], capture_output=True, **options)

    refusal = run(
        "pack", "my model.joblib", "--data", "sample.csv", "--label", "truth", "--out", "m"
    )
    code = re.search(r"my_model.py:\n\n(.*?)\n\n", refusal.stderr, re.S)[1]
    (tmp_path / "my_model.py").write_text(textwrap.dedent(code))
    assert (
        run(*shlex.split(re.search(r"laya-plugins (pack .*)", refusal.stderr)[1])).returncode == 0
    )
    variable, value = re.search(r"(\w+)=(\S+) laya-plugins serve", refusal.stderr).groups()
    decisions = run("decide", "m", "fresh.csv", **{variable: value}).stdout.splitlines()
    assert [int(json.loads(line)["action"]) for line in decisions] == model.predict(FRESH).tolist()
