"""Which NVIDIA GPUs this process has, found without starting CUDA.

Once a process has started CUDA, the children that it forks cannot use it.
"""

import ctypes
import itertools
import os
import re
from functools import cache

import msgspec

from shared_core.api.rungs import CUDA, RUNGS
from shared_core.api.settings import Settings

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
NO_DEVICE = -1

_FATAL_ERRORS = re.compile(
    # As the driver names them, and as ONNX Runtime and PyTorch describe them.
    "CUDA_ERROR_(ILLEGAL_|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE|INVALID_PC|HARDWARE_STACK_ERROR"
    "|ASSERT|LAUNCH_FAILED|LAUNCH_TIMEOUT|ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE|CONTAINED)(?!STATE)"
    "|CUDA.*(illegal memory access|illegal instruction|misaligned address|hardware stack error"
    "|invalid program counter|device-side assert|unspecified launch failure|launch timed out"
    "|uncorrectable)"
)


def count() -> int:
    """Return how many GPUs are visible. Numba's CUDA simulator counts as one."""
    installed = _installed() or int(os.environ.get("NUMBA_ENABLE_CUDASIM") == "1")
    if (listed := os.environ.get(VISIBLE_DEVICES)) is None:
        return installed
    names = list(itertools.takewhile(re.compile(r"\s*(\d|GPU-|MIG-)").match, listed.split(",")))
    # The list is trusted if NVML finds nothing, since a container may have CUDA without NVML.
    return len(names) if "MIG-" in listed else min(len(names), installed or len(names))


@cache
def _installed() -> int:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    found = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(found))
        nvml.nvmlShutdown()
    return found.value


def has_gpu(settings: Settings) -> bool:
    """Return whether this replica has a GPU to use."""
    return settings.device != NO_DEVICE and count() > 0


def for_replica(settings: Settings, index: int) -> Settings:
    """Give the GPUs to a machine's replicas in turn, unless `device` is not the default."""
    if settings.device or not count():
        return settings
    return msgspec.structs.replace(settings, device=index % count())


def without_gpu(settings: Settings) -> Settings:
    """Return settings that load a bundle on the CPU, even if these name only the `cuda` rung."""
    rungs = tuple(rung for rung in settings.rungs or () if rung != CUDA or settings.rungs == RUNGS)
    return msgspec.structs.replace(settings, device=NO_DEVICE, rungs=rungs or None)


def is_fatal(error_text: str) -> bool:
    """Return whether this is a CUDA error after which only a new process can use the GPU."""
    return bool(_FATAL_ERRORS.search(error_text))
