import itertools
import logging
import os
import threading

import pytest
from hypothesis import HealthCheck, settings

from shared_core.system import gpus

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests load ONNX Runtime before the product does
for name in [name for name in os.environ if name.startswith("LAYA_PLUGINS_")]:
    del os.environ[name]
os.environ["LAYA_PLUGINS_HANG_MS"] = "60000"  # a busy machine is not a hang
os.environ["LAYA_PLUGINS_BUDGET_MS"] = "60000"  # nor a slow rung
os.environ["LAYA_PLUGINS_RECHECK_SHARE"] = "0"  # no model is called behind a test's back
os.environ["LAYA_PLUGINS_CUDA_MIN_ROWS"] = "1"  # no rung is chosen by timing
if gpus.count():  # only `tests/gpu` uses a GPU, in processes of its own
    os.environ |= {"GPUS_FOR_TESTS": os.environ.get(gpus.VISIBLE_DEVICES, "0")}
    os.environ[gpus.VISIBLE_DEVICES] = ""
# Tests share the cores, where OpenMP's threads would spin for minutes, each waiting for the other.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def bundle(tmp_path):
    """Writes a bundle in a new folder: see `tests.bundles.write`."""
    from tests.bundles import write

    numbers = itertools.count()
    return lambda **parts: write(tmp_path / f"bundle{next(numbers)}", **parts)


@pytest.fixture
def load(bundle):
    """Writes a bundle and loads it."""
    from laya_plugins import Runtime

    return lambda settings=None, **parts: Runtime.load(bundle(**parts), **(settings or {}))


@pytest.fixture
def redis(tmp_path):
    from tests.redis_server import Redis

    with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def logged(caplog):
    """Returns this thread's warnings so far. Earlier tests' runtimes may still be logging."""
    thread = threading.get_ident()
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.thread == thread and record.levelno >= logging.WARNING
    ]
