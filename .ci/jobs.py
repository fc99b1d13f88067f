"""For each extra, the job that it is for. `.ci/installed` runs one where only that is installed."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import laya_plugins as laya
from shared_core.models.gpu_libraries import REINSTALL

RECORDS = [{"amount": n + 0.5, "country": "US", "label": "ab"[n > 100]} for n in range(200)]


def run(*arguments):
    return subprocess.run(["laya-plugins", *arguments], capture_output=True, text=True)


def base():
    with laya.Runtime.load("payments", trace_dir="trace") as runtime:
        assert runtime.decide(RECORDS[-1]).action == "block"
        assert runtime.explain(RECORDS[-1]).counterfactuals
    assert run("audit", "verify", "trace").returncode == 0
    assert laya.Client and laya.LayaClassifier and laya.pack and laya.train  # noqa: PT018
    assert not {"ray", "bentoml", "torch", "pandas", "redis"} & sys.modules.keys()
    assert 'pip install ".[ray]"' in run("serve", "payments").stderr


def served(platform):
    from laya_plugins.cli.options import PlatformName
    from laya_plugins.deploy.serve.plan import Plan
    from laya_plugins.deploy.serve.server import launch

    with launch(
        PlatformName(platform).platform(), Plan.on_loopback(Path("payments").absolute())
    ) as server:
        assert laya.Client(server.address, "payments").decide(RECORDS[-1]).action == "block"
    exported = run("export", platform, "payments", f"on-{platform}")
    assert exported.returncode == 0, exported.stderr


def demo(platform="triton"):
    assert json.loads(run("demo", "--on", platform, "--json").stdout)["accuracy"] > 0.9


def pack():
    from sklearn.datasets import load_wine
    from sklearn.tree import DecisionTreeClassifier

    frame, labels = load_wine(return_X_y=True, as_frame=True)
    assert laya.pack(DecisionTreeClassifier().fit(frame, labels), data=frame, out="wine").is_dir()


def text():
    cached = laya.LayaClassifier(lambda texts: [[0.9, 0.1]] * len(texts), model_version="v1")
    assert cached.predict(["where is my order"]).tolist() == [0]
    __import__("tokenizers")


def report():
    Path("records").write_text(json.dumps(RECORDS))
    run("drift", "payments", "records", "--report", "drift.html")
    assert "<svg" in Path("drift.html").read_text()


def parquet():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), "records.parquet")
    assert len(run("decide", "payments", "records.parquet").stdout.splitlines()) == len(RECORDS)


def backfill():
    import pandas as pd

    window = 'name = "n"\ntype = "count"\nby = "country"\nid = "id"\ntime = "at"\nwindow = "9s"'
    Path("windows.toml").write_text(f"[[features]]\n{window}")
    history = pd.DataFrame(RECORDS).assign(id=range(200), at=range(200))
    assert laya.backfill(history, "windows.toml")["n"].max() == 9


def redis():
    with laya.Runtime.load("payments", redis_url=f"unix://{Path.cwd()}/absent") as runtime:
        assert runtime.stats()["metrics"]["laya_redis_up"] == [{"value": 0}]


def kafka():
    from confluent_kafka import Producer

    laya.Runtime.load("payments").close()  # compile the kernels first
    owner = Producer({"test.mock.num.brokers": 1, "enable.metrics.push": False})
    [broker] = owner.list_topics().brokers.values()
    owner.produce("in", json.dumps(RECORDS[0]))
    owner.flush()
    command = ["timeout", "--preserve-status", "30", "laya-plugins", "stream", "payments", "--json"]
    command += ["--from", "in", "--to", "out", "--brokers", f"{broker.host}:{broker.port}"]
    assert json.loads(subprocess.check_output(command))["decided"] == 1


def otel():
    from shared_core.serving import spans

    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://127.0.0.1:4318"  # no span is sent
    assert spans.provider().resource.attributes["service.name"] == "laya-plugins"


def checkpoint():
    import checkpoints

    laya.pack(checkpoints.tiny(Path("tiny")), question=checkpoints.CHOICE, out="team")
    assert laya.Runtime.load("team").decide({"state": "refund"}).source == "model"


def train():
    assert laya.train(RECORDS, label="label", out="trained")["accuracy"] > 0.9


def gpu():
    """Once `doctor` has tried CUDA, the loader finds each library but the driver's."""
    subprocess.run(["uv", "pip", "install", "--quiet", *REINSTALL.split()], check=True)
    subprocess.run([sys.executable, __file__, "gpu_libraries"], check=True)


def gpu_libraries():
    import ctypes

    import numba
    import onnxruntime
    from numba import cuda
    from typer.testing import CliRunner

    from laya_plugins.cli import app

    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    state = json.loads(CliRunner().invoke(app, ["doctor", "--json"]).stdout)["rungs"]["cuda"]
    assert state == "up" or "networks it is down: CUDA did not start" in state, state
    print(state)
    provider = Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
    listing = subprocess.run(["ldd", provider], capture_output=True, text=True, check=True).stdout
    needed = set(re.findall(r"^\s*(lib\S+) =>", listing, re.MULTILINE))
    assert any("cublas" in name for name in needed)
    for name in needed - {"libcuda.so.1"} | {"libcudnn.so.9"}:  # it opens cuDNN only later
        ctypes.CDLL(name)
    loaded = Path("/proc/self/maps").read_text()
    paths = set(re.findall(r"/\S*/libcu\S+", loaded))
    assert all(path.startswith(sys.prefix) or "libcuda.so" in path for path in paths), paths
    assert ".target sm_90" in cuda.compile_ptx(lambda x: None, (numba.int64,), cc=(9, 0))[0]


JOBS = {
    job.__name__: job for job in (base, demo, pack, text, report, parquet, redis, checkpoint, train)
}
JOBS |= {"backfill": backfill, "gpu": gpu, "gpu_libraries": gpu_libraries, "otel": otel}
JOBS |= {"kafka": kafka}
JOBS |= {platform: partial(served, platform) for platform in ("ray", "bento", "triton")}
JOBS |= {f"demo,{platform}": partial(demo, platform) for platform in ("ray", "bento")}

JOBS[sys.argv[1]]()
