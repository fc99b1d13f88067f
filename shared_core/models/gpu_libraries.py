"""The libraries that the `cuda` rung needs: loading them, and what to do if they are missing."""

import contextlib
import io
import logging
from functools import cache
from importlib import metadata
from typing import Any

from shared_core.stages.ladder.base import RungDownError
from shared_core.stages.ladder.rung import Fault
from shared_core.system import gpus

log = logging.getLogger("laya_plugins")

REINSTALL = "--force-reinstall --no-deps onnxruntime-gpu"
"""Arguments for `pip install`. The CPU and GPU wheels overwrite each other's files."""

_INSTALL = 'install the `gpu` extra: in the checkout of laya-plugins, run pip install ".[gpu]"'


def require_numba_cuda() -> None:
    """Raise `RungDownError` unless there is a GPU, and the package that compiles trees for it."""
    if not gpus.count():
        raise RungDownError("there is no NVIDIA GPU", "install")
    if not _is_installed("numba-cuda"):
        raise RungDownError(f"trees need numba-cuda; {_INSTALL}", "install")


def remedy_for_missing_provider() -> str:
    """Say how to get the build of ONNX Runtime that has CUDA."""
    if not _is_installed("onnxruntime-gpu"):
        return f"{_INSTALL} && pip install {REINSTALL}"
    return f"the CPU wheel has overwritten onnxruntime-gpu, so run pip install {REINSTALL}"


def _is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


@cache
def preload(onnxruntime: Any) -> None:
    """Load the CUDA libraries that pip installed, which the system's loader does not search for."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:  # stdout is for a command's results
        onnxruntime.preload_dlls()
    if printed.getvalue() and gpus.count():
        log.warning("ONNX Runtime: %s", " ".join(printed.getvalue().split()))


def start_failure(error: Exception | str) -> RungDownError:
    """Return the error for a GPU that CUDA could not use, with the likely remedy."""
    text = " ".join(str(error).split())[:400]
    kind = Fault.of(error).kind if isinstance(error, Exception) else "error"
    if kind == "fatal":
        return RungDownError(f"CUDA has had a fatal error ({text}); restart this process", "fatal")
    remedy = "check that the `gpu` extra is installed, and that nvidia-smi shows CUDA 13 or later"
    if kind == "memory":
        remedy = "free some of the GPU's memory"
    return RungDownError(f"CUDA did not start ({text}); {remedy}", "install")
