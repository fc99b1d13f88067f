"""Hardware profiles: what `laya-plugins tune` chose for one model on one kind of machine."""

import contextlib
import logging
import platform
from pathlib import Path
from typing import Self

import msgspec

from shared_core.api.rungs import RUNGS
from shared_core.api.settings import Positive, Settings
from shared_core.bundle.digest import digest_of
from shared_core.models import onnx_session
from shared_core.native import host_cpu
from shared_core.system.cpus import cpus_a_replica

log = logging.getLogger("laya_plugins")

FOLDER = "profiles"
FORMAT = 1

_VECTOR_SETS = ("avx", "amx", "fma", "sse4", "neon", "sve", "dotprod", "i8mm")


class Machine(msgspec.Struct, frozen=True):
    cpu: str
    instruction_sets: tuple[str, ...]
    cpus: int
    """One replica's share."""
    providers: tuple[str, ...]

    @classmethod
    def here(cls, settings: Settings) -> Self:
        name = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, IndexError):
            name = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0]
        return cls(
            f"{name.strip().lstrip(': ')} ({host_cpu.name()})",
            tuple(feature for feature in host_cpu.features() if feature.startswith(_VECTOR_SETS)),
            cpus_a_replica(settings),
            tuple(onnx_session.providers()),
        )

    @property
    def file(self) -> str:
        return f"{digest_of(self)[:16]}.json"


class Trial(msgspec.Struct, frozen=True):
    rung: str
    threads: Positive
    batch_rows: Positive
    p50_ms: float
    p99_ms: float
    records_a_second: float


class Profile(msgspec.Struct, frozen=True):
    format: int
    model: str
    """Its digest."""
    machine: Machine
    p99_ms: float
    choice: Trial
    trials: list[Trial]


def profiles_folder(bundle: Path, settings: Settings) -> Path:
    return Path(settings.profiles) if settings.profiles else bundle / FOLDER


def with_profile(settings: Settings, bundle: Path, model: str) -> Settings:
    """The settings, with this machine's profile for those that were not given."""
    folder = profiles_folder(bundle, settings)
    is_all_given = settings.rungs and settings.threads and settings.batch_rows
    if is_all_given or not (settings.profiles or any(folder.glob("*.json"))):
        return settings
    machine = Machine.here(settings)
    try:
        profile = msgspec.json.decode((folder / machine.file).read_bytes(), type=Profile)
        if profile.format != FORMAT or profile.choice.rung not in RUNGS:
            raise ValueError("the profile for this machine is from a later release")
        if profile.model != model:
            raise ValueError("the profile for this machine is for another model")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        absent = f"none is for this machine: {machine.cpu}, {machine.cpus} CPUs a replica"
        reason = absent if isinstance(error, FileNotFoundError) else error
        log.warning("%s: no profile is used (%s); run `laya-plugins tune` here", folder, reason)
        return settings
    choice = profile.choice
    log.info("%s: tuned to %s", folder, choice)
    return msgspec.structs.replace(
        settings,
        rungs=settings.rungs or RUNGS[RUNGS.index(choice.rung) :],
        threads=settings.threads or choice.threads,
        batch_rows=settings.batch_rows or choice.batch_rows,
    )
