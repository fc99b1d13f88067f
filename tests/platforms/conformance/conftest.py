"""The fixtures that all conformance tests share: one server per platform, with every bundle."""

import contextlib
import importlib.util
import json
import os
from pathlib import Path
from unittest import mock

import httpx
import pytest
import tritonclient.grpc as triton
from catboost import CatBoostClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import laya_plugins as laya
from laya_plugins import Client
from laya_plugins.deploy.serve.plan import Plan
from tests import bundles, checkpoints, data, texts
from tests.bundles import AMOUNT, feature, rule_only
from tests.platforms import faulty, otlp
from tests.platforms.servers import BEARER, KEY, TOKEN, serve

RULES = """
rule 退款 { when: contains(note, "退款") then: force 人工审核, add flag 可疑 }
rule one { when: amount == 13 then: only allow }
rule other { when: amount == 13 then: forbid allow }
rule strict { when: amount == 7000 then: forbid 人工审核 }
"""

STATISTICS = {"format": 1, "rows": 999, "actions": {"allow": 0.5, "block": 0.5}}
STATISTICS["features"] = {"amount": {"effect": 1, "quantiles": list(range(2, 200, 2))}}
WATCHED = {
    "rules": "rule 大额 { when: amount > 190 then: force block }",
    "cache": {"mode": "similar", "bypass": "never"},
    "files": {"stats.json": json.dumps(STATISTICS)},
}

# A model that returns NaN if it gets more than 64 rows at once.
AT_MOST_64 = bundles.graph("""
    g (float[N, 1] x) => (float[N, 1] p) <float limit = {64}, float zero = {0}> {
        rows = Shape<end = 1>(x)  count = Cast<to = 1>(rows)  room = Sub(limit, count)
        root = Sqrt(room)  poison = Mul(root, zero)  y = Add(x, poison)  p = Sigmoid(y) }""")

# A model that takes a few tenths of a millisecond per row.
SLOW = bundles.graph("""
    g (float[N, 1] x) => (float[N, 1] p) <int64[2] wide = {1, 50000}, int64[1] across = {1}> {
        a = Expand(x, wide)  b = Sin(a)  c = Cos(b)  d = Tan(c)
        y = ReduceMean(d, across)  p = Sigmoid(y) }""")


@pytest.fixture(scope="package")
def text_models(tmp_path_factory):
    """A transformer and a Python model, with records. The examples' models if DATA_SETS is set."""
    root = tmp_path_factory.mktemp("texts")
    if not data.FOLDER:
        records = [{"text": " ".join(texts.WORDS[n % 4 :] * n)} for n in range(40)]
        tickets = bundles.write(root / "tickets", name="tickets", **texts.classifier_parts())
        parts = texts.KEYWORDS | {"model": {"path": None, "factory": "tests.texts:Keywords"}}
        intents = bundles.write(root / "intents", name="intents", **parts)
        yield "tests.texts:Keywords", {"tickets": (tickets, records), "intents": (intents, records)}
        return
    import chinese_model
    import ticket_triage

    tickets, intents = data.public("banking77_train"), data.chinese()
    ticket_triage.build(tickets[:200], root / "tickets")
    weights = root / chinese_model.FILE
    weights.write_bytes(chinese_model.train(intents["text"][:2000], intents["label"][:2000]))
    laya.pack("chinese_model:load", files=weights, data=intents[:500], out=root / "intents")
    held_out = {"tickets": tickets[-100:], "intents": intents[-300:]}
    yield "chinese_model:load", {n: (root / n, f.to_dict("records")) for n, f in held_out.items()}


@pytest.fixture(scope="package")
def converted(tmp_path_factory):
    """Models as teams train them, each with its bundle and with records that it has not seen."""
    root, frame = tmp_path_factory.mktemp("converted"), data.mixed(rows=12_000)
    labels, strings = frame.pop("label") == "yes", list(frame.select_dtypes(exclude="number"))
    frame = frame.fillna(dict.fromkeys(strings, "unknown"))
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), strings), remainder=StandardScaler()
    )
    models = {
        "catboost": CatBoostClassifier(
            200, cat_features=strings, verbose=0, allow_writing_files=False, thread_count=1
        ),
        "calibrated": CalibratedClassifierCV(
            make_pipeline(columns, XGBClassifier(n_estimators=60)), method="isotonic", cv=3
        ),
    }
    for name, model in models.items():
        model.fit(frame[:-500], labels[:-500].astype(int))
        laya.pack(model, data=frame[:1000], out=root / name)
    return {name: (root / name, model, frame[-500:]) for name, model in models.items()}


@pytest.fixture(scope="package")
def folders(tmp_path_factory, table, text_models, converted):
    root = tmp_path_factory.mktemp("conformance")
    parts = {
        "payments": {
            "onnx": bundles.fragile(),
            "features": [AMOUNT, rule_only("note", "text", default="")],
            "actions": ["allow", "block", "人工审核"],
            "fallback_actions": ["人工审核"],
            "rules": RULES,
        },
        "vectors": {
            "onnx": bundles.linear([[1, 0], [0, 1], [0, 2]], [0, 0]),
            "features": [AMOUNT | {"default": 1}, feature("embedding", "vector", size=2)],
        },
        "changing": {},
        "watched": WATCHED,
        "labels": {"model": {"kind": "labels", "thresholds": 0.4}},
        "scores": {"model": {"kind": "scores"}},
        "small": {"onnx": AT_MOST_64, "cache": {"mode": "off"}},
        "slow": {"onnx": SLOW, "cache": {"mode": "off"}},
    }
    parts["faulty"] = faulty.parts(root / "fault")
    bundle_folders = {
        name: bundles.write(root / name, name=name, **part) for name, part in parts.items()
    }
    if importlib.util.find_spec("laya"):
        source, bare = (
            checkpoints.tiny(root / "tiny"),
            {"type": "choice", "criteria": ["low", "soon"]},
        )
        for name, question in (checkpoints.QUESTIONS | {"bare": bare}).items():
            bundle_folders[name] = laya.pack(source, question=question, out=root / name)
        text = (
            (manifest := root / "bare/laya.toml")
            .read_text()
            .replace("actions = [\n", 'actions = ["review",', 1)
        )
        manifest.write_text(text + '[[gate]]\nwhen = "confidence <= 1"\naction = "review"\n')
    bundle_folders |= {name: folder for name, (folder, _, _) in converted.items()}
    return (
        bundle_folders
        | {"table": table[0]}
        | {name: entry[0] for name, entry in text_models[1].items()}
    )


@pytest.fixture(scope="package")
def collector():
    with otlp.receiver() as receiver:
        yield receiver


@pytest.fixture(scope="package", params=["in-process", "ray", "bento", "triton"])
def server(request, folders, text_models, collector, tmp_path_factory):
    is_real = request.param != "in-process"
    excluded = () if is_real else ("urgency", "refund", "bare")  # only the HTTP tests need these
    plan = Plan.on_loopback(
        *(folder for name, folder in folders.items() if name not in excluded),
        model=["tests.platforms.faulty:load", text_models[0]],
        api_key=KEY,
        batch_rows=64,
        max_queue_rows=300,
        hang_ms=2000,
        watch=True,
        candidate=tmp_path_factory.mktemp("candidate"),
        rollout="canary",
        canary_steps=[0.5],
        canary_hold_seconds=0.5,
        shadow_share=1,
        recheck_share=0.001,
        allow_explain=True,
        stage_budgets_ms={"rules": 1e-9},
        trace_dir=tmp_path_factory.mktemp("trace"),
        **({"log_level": "info", "log_json": True} if is_real else {}),
    )
    ray_environment = {"RAY_AUTH_TOKEN": TOKEN, "RAY_metrics_report_interval_ms": "1000"}
    with mock.patch.dict(os.environ, **ray_environment), contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, collector.environment if is_real else {}):
            running = stack.enter_context(serve(request.param, plan))
        running.platform, running.candidate = request.param, Path(plan.settings.candidate)
        running.trace = Path(plan.settings.trace_dir)
        yield running


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture
def client(server):
    with Client(server.address, "payments", api_key=KEY, timeout=60) as client:
        yield client


@pytest.fixture
def http(server):
    if not server.url:
        pytest.skip("in process there is no HTTP")
    with httpx.Client(base_url=server.url, headers=BEARER, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture
def post(http):
    return lambda **request: http.post("/v1/decide", **request)
