import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

import shared_core
from shared_core.system import cpus as module


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Fakes a machine with 64 cores and the given cgroup files."""

    def make(files):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
        monkeypatch.setattr(module, "CGROUP", tmp_path)
        monkeypatch.setattr(module, "MEMBERSHIP", tmp_path / "membership")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"membership": "0::/a/b\n", "a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
    ],
)
def test_threads_follow_the_quota(host, files, cpus):
    host(files)
    assert module.usable_cpus() == cpus


@pytest.mark.parametrize(
    ("settings", "threads"), [({}, 2), ({"replicas": 2}, 1), ({"threads": 5}, 5)]
)
def test_replicas_share_the_cpu_quota(host, load, monkeypatch, settings, threads):
    host({"cpu.max": "200000 100000"})
    thread_counts, real = [], onnxruntime.InferenceSession

    def recording_session(model, options, *rest, **keywords):
        thread_counts.append(options.intra_op_num_threads)
        return real(model, options, *rest, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", recording_session)
    load(settings)
    assert thread_counts == [threads]


PINNED = """
import os, sys
from shared_core.api import settings
from shared_core.system import cpus
two_replicas = settings.Settings(replicas=2)
cpus.pin(two_replicas)
print(cpus.threads_for(two_replicas), *os.sched_getaffinity(0), flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux" or module.usable_cpus() < 2, reason="needs two cores")
def test_pinned_replicas_take_different_cores():
    command = [sys.executable, "-c", PINNED]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        (threads, *first_cores), (_, *second_cores) = (
            p.stdout.readline().split() for p in (first, second)
        )
    assert int(threads) == len(first_cores) == len(second_cores) == module.usable_cpus() // 2
    assert not set(first_cores) & set(second_cores)


@pytest.mark.parametrize("has_home", [True, False])
def test_kernels_work_from_a_read_only_install(tmp_path, has_home):
    """A file is put in place of each cache folder, which stops even root from writing there."""
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(
        Path(shared_core.__file__).parent, tmp_path / "shared_core", ignore=ignored
    )
    (copy / "stages/ladder/__pycache__").touch()
    (tmp_path / "home").mkdir() if has_home else (tmp_path / "home").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    code = "from shared_core.stages.ladder import kernels; print(kernels.__file__)"
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=environment | {"HOME": str(tmp_path / "home")},
    )
    assert str(copy) in output.decode()
    assert bool(list(tmp_path.glob("home/**/*.nbi"))) == has_home
