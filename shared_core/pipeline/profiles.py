"""Hardware profiles: what `laya-plugins tune` chose for one model on one kind of machine."""

import contextlib
import logging
import math
import platform
from pathlib import Path
from typing import Self

import msgspec

from shared_core.api.rungs import CUDA, RUNGS
from shared_core.api.settings import Positive, Settings
from shared_core.bundle.digest import digest_of
from shared_core.models import onnx_session
from shared_core.native import host_cpu
from shared_core.stages.ladder.routing import NEVER, first_winning_size
from shared_core.system import gpus
from shared_core.system.cpus import cpus_per_replica

log = logging.getLogger("laya_plugins")

FOLDER = "profiles"
FORMAT = 1

_SIMD_PREFIXES = ("avx", "amx", "fma", "sse4", "neon", "sve", "dotprod", "i8mm")


class Machine(msgspec.Struct, frozen=True):
    """The hardware and the ONNX Runtime providers that a profile applies to."""

    cpu: str
    instruction_sets: tuple[str, ...]
    cpus: int
    """The number of CPUs that one replica can use."""
    providers: tuple[str, ...]

    @classmethod
    def here(cls, settings: Settings) -> Self:
        """Describe the machine that this process runs on."""
        name = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, IndexError):
            name = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0]
        return cls(
            f"{name.strip().lstrip(': ')} ({host_cpu.name()})",
            tuple(feature for feature in host_cpu.features() if feature.startswith(_SIMD_PREFIXES)),
            cpus_per_replica(settings),
            tuple(onnx_session.providers()),
        )

    @property
    def file(self) -> str:
        """The name of the profile file for this kind of machine."""
        return f"{digest_of(self)[:16]}.json"


class Trial(msgspec.Struct, frozen=True):
    """One configuration that `tune` measured, with its latency and throughput."""

    rung: str
    threads: Positive
    batch_rows: Positive
    p50_ms: float
    p99_ms: float
    records_a_second: float


class Profile(msgspec.Struct, frozen=True):
    """The contents of a profile file: every trial, and the one that was chosen."""

    format: int
    model: str
    """The digest of the model that was tuned."""
    machine: Machine
    p99_ms: float
    choice: Trial
    trials: list[Trial]
    reason: str = ""
    """Why `choice` was chosen, for people to read."""


def profiles_folder(bundle: Path, settings: Settings) -> Path:
    """Return the folder of profiles: the setting `profiles`, or else the one in the bundle."""
    return Path(settings.profiles) if settings.profiles else bundle / FOLDER


def with_profile(settings: Settings, bundle: Path, model_digest: str) -> Settings:
    """Fill in `rungs`, `threads`, `batch_rows` and `cuda_min_rows` from this machine's profile.

    If there are profiles but none fits this machine and model, it logs a warning and returns the
    settings unchanged.
    """
    folder = profiles_folder(bundle, settings)
    are_all_set = settings.rungs and settings.threads and settings.batch_rows
    if are_all_set or not (settings.profiles or any(folder.glob("*.json"))):
        return settings
    machine = Machine.here(settings)
    try:
        profile = msgspec.json.decode((folder / machine.file).read_bytes(), type=Profile)
        if profile.format != FORMAT or profile.choice.rung not in RUNGS:
            raise ValueError("the profile for this machine is from a later release")
        if profile.model != model_digest:
            raise ValueError("the profile for this machine is for another model")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        no_match = f"none is for this machine: {machine.cpu}, {machine.cpus} CPUs a replica"
        reason = no_match if isinstance(error, FileNotFoundError) else error
        log.warning("%s: no profile is used (%s); run `laya-plugins tune` here", folder, reason)
        return settings
    choice = profile.choice
    log.info("%s: tuned to %s", folder, choice)
    rungs = RUNGS[RUNGS.index(choice.rung) :]
    if gpus.has_gpu(settings) and CUDA not in rungs:  # it is used for the sizes at which it wins
        rungs = (CUDA, *rungs)
    min_rows = _cuda_min_rows(profile)
    gpu_rows = min_rows if min_rows and min_rows != NEVER and gpus.has_gpu(settings) else 0
    return msgspec.structs.replace(
        settings,
        rungs=settings.rungs or rungs,
        cuda_min_rows=settings.cuda_min_rows or min_rows,
        threads=settings.threads or choice.threads,
        batch_rows=settings.batch_rows or max(choice.batch_rows, gpu_rows),
    )


def _cuda_min_rows(profile: Profile) -> int | None:
    """Return the size from which the GPU won the trials, or None if there are none to compare."""
    gpu_times, cpu_times = dict[int, float](), dict[int, float]()
    for trial in (trial for trial in profile.trials if trial.threads == profile.choice.threads):
        times = gpu_times if trial.rung == CUDA else cpu_times
        times[trial.batch_rows] = min(trial.p50_ms, times.get(trial.batch_rows, math.inf))
    if not (gpu_times and cpu_times):
        return None
    # A size that the CPU has no trial for was too slow on it.
    return first_winning_size(
        [(rows, time, cpu_times.get(rows, math.inf)) for rows, time in sorted(gpu_times.items())]
    )
