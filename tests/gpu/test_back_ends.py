"""Runs the GPU tests on each back end. Each needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import need_program

HERE = Path(__file__).parent
GPUS = os.environ.get("GPUS_FOR_TESTS")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="numba-cuda is installed on Linux")


def run_tests(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-n0", f"--confcutdir={HERE}", *arguments]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("LAYA_PLUGINS_")}
    done = subprocess.run(
        command, env=inherited | environment, cwd=HERE.parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_on_the_simulator():
    run_tests(HERE / "on_device.py", NUMBA_ENABLE_CUDASIM="1", CUDA_VISIBLE_DEVICES="0")


def test_on_the_emulated_driver():
    need_program("cc")
    run_tests("-p", "tests.gpu.emulator", HERE / "on_device.py", HERE / "on_emulator.py")


@pytest.mark.gpu
@pytest.mark.skipif(not GPUS, reason="needs a CUDA device")
def test_on_hardware():
    run_tests(HERE / "on_device.py", HERE / "on_hardware.py", CUDA_VISIBLE_DEVICES=GPUS)
