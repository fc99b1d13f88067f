"""The settings: options that belong to a deployment rather than to a bundle."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec

from shared_core.api.errors import BundleError, suggest
from shared_core.api.rungs import RUNGS

log = logging.getLogger("laya_plugins")

ENV_PREFIX = "LAYA_PLUGINS_"

STAGES = ("queue", "parse", "rules", "cache", "model", "arbiter")

_PATHS: tuple[str, ...] = ("candidate", "profiles", "trace_dir", "snapshot_dir")
_PATHS += ("api_key_file", "grpc_tls_cert", "grpc_tls_key")
_SECRETS = ("api_key", "trace_key", "trace_encryption_key", "redis_url")

MIN_LISTED_KEY_LENGTH = 12
"""Without it, a phrase given as `api_key` would be read as several keys that are easy to guess."""

ANY_TIME = 1e10
"""A `max_skew_seconds` large enough to accept the old timestamps in a file of records."""

Positive = Annotated[int, msgspec.Meta(gt=0)]
AboveZero = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Every deployment setting. `docs/settings.md` describes each."""

    rungs: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] | None = None
    threads: Positive | None = None
    replicas: Positive = 1
    device: Annotated[int, msgspec.Meta(ge=-1)] = 0
    cuda_min_rows: Positive | None = None
    restart_on_gpu_error: bool = False
    batch_rows: Positive | None = None
    budget_ms: AboveZero = 32.8
    hang_ms: AboveZero = 1000.0
    slow_to_rules: bool = False
    watch: bool = False
    candidate: str | None = None
    rollout: Literal["shadow", "canary"] = "shadow"
    shadow_share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.1
    canary_key: str | None = None
    canary_steps: Annotated[tuple[Share, ...], msgspec.Meta(min_length=1)] = (0.01, 0.1, 0.5)
    canary_hold_seconds: Annotated[float, msgspec.Meta(ge=0)] = 300.0
    max_candidate_errors: Share = 0.001
    max_candidate_disagreement: Share = 0.05
    max_candidate_slowdown: AboveZero = 2.0
    pin_cores: bool = False
    profiles: str | None = None
    model: tuple[str, ...] | None = None
    route_by: str | None = None
    api_key: Annotated[str, msgspec.Meta(pattern=r"^[!-~]+( [!-~]+)*\Z")] | None = None
    api_key_file: str | None = None
    grpc_host: str = "127.0.0.1"
    grpc_port: Annotated[int, msgspec.Meta(gt=0, le=65535)] = 8001
    grpc_tls_cert: str | None = None
    grpc_tls_key: str | None = None
    allow_explain: bool = False
    log_level: Literal["debug", "info", "warning", "error"] | None = None
    log_json: bool = False
    metrics: bool = True
    stage_budgets_ms: dict[str, AboveZero] = {}
    recheck_share: Share = 0.001
    drift_window: Annotated[int, msgspec.Meta(ge=100, le=1_000_000)] = 2000
    trace_dir: str | None = None
    trace_key: Annotated[str, msgspec.Meta(min_length=16)] | None = None
    trace_encryption_key: Annotated[str, msgspec.Meta(min_length=32)] | None = None
    trace_reasons: tuple[str, ...] | None = None
    trace_forced_share: Share = 0.0
    trace_when_full: Literal["refuse", "drop"] = "refuse"
    trace_queue_rows: Positive = 16_384
    trace_file_bytes: Positive = 256 * 1024 * 1024
    snapshot_dir: str | None = None
    snapshot_seconds: AboveZero = 60.0
    redis_url: str | None = None
    redis_timeout_ms: AboveZero | None = None
    redis_ttl_seconds: AboveZero = 3600.0
    share_cache: bool = True
    max_skew_seconds: Annotated[float, msgspec.Meta(gt=0, le=ANY_TIME)] = 300.0
    late_records: Literal["refuse", "flag"] | None = None
    max_window_events: Positive = 2_000_000
    max_request_bytes: Positive = 16 * 1024 * 1024
    max_records: Positive = 4096
    max_queue_rows: Positive = 32_768
    max_queue_bytes: Positive = 64 * 1024 * 1024
    max_json_depth: Positive = 32
    max_text_chars: Positive = 100_000
    max_rules: Positive = 10_000
    max_condition_depth: Annotated[int, msgspec.Meta(gt=0, le=200)] = 64

    @classmethod
    def resolve(cls, **keywords: Any) -> Self:
        """Build the settings from keywords, then `LAYA_PLUGINS_<NAME>` variables, then defaults.

        A keyword whose value is None counts as not given.

        Raises:
            BundleError: A setting is unknown or has an invalid value.
        """
        values = cls._read_environment() | {k: v for k, v in keywords.items() if v is not None}
        if unknown := keywords.keys() - set(cls.__struct_fields__):
            name = min(unknown)
            raise BundleError(f"unknown setting {name!r}; {suggest(name, cls.__struct_fields__)}")
        values = {name: _parse_setting(name, value) for name, value in values.items()}
        try:
            settings = msgspec.convert(values, cls, strict=False)
        except msgspec.ValidationError as error:
            problem, _, name = str(error).rstrip("`").partition(" - at `$.")
            name = name.partition("[")[0]
            raise BundleError(
                f"setting {name} (or {ENV_PREFIX}{name.upper()}): {problem}"
            ) from None
        for rung in settings.rungs or ():
            if rung not in RUNGS:
                raise BundleError(f"setting rungs: no rung {rung!r}; {suggest(rung, RUNGS)}")
        for stage in settings.stage_budgets_ms.keys() - set(STAGES):
            raise BundleError(
                f"setting stage_budgets_ms: no stage {stage!r}; {suggest(stage, STAGES)}"
            )
        if list(settings.canary_steps) != sorted(settings.canary_steps):
            raise BundleError("setting canary_steps must rise, as in 0.01,0.1,0.5")
        if bool(settings.grpc_tls_cert) != bool(settings.grpc_tls_key):
            raise BundleError("settings grpc_tls_cert and grpc_tls_key need each other; give both")
        keys = (settings.api_key or "").split()
        if len(keys) > 1 and min(map(len, keys)) < MIN_LISTED_KEY_LENGTH:
            raise BundleError(
                "setting api_key: spaces separate several keys, and each then needs at least "
                f"{MIN_LISTED_KEY_LENGTH} characters"
            )
        return settings

    @classmethod
    def _read_environment(cls) -> dict[str, Any]:
        names = {ENV_PREFIX + name.upper(): name for name in cls.__struct_fields__}
        for variable in os.environ:
            if variable.startswith(ENV_PREFIX) and variable not in {*names, f"{ENV_PREFIX}BUNDLE"}:
                log.warning("%s is not a setting; %s", variable, suggest(variable, names))
        return {name: value for key, name in names.items() if (value := os.environ.get(key))}

    def as_environment(self) -> dict[str, str]:
        """Return the environment variables that give another process these same settings."""
        values = msgspec.structs.asdict(self).items()
        return {
            ENV_PREFIX + name.upper(): _format_setting(value)
            for name, value in values
            if value is not None
        }

    def offline(self) -> Self:
        """Return settings for an offline tool, which must have no side effects.

        They have no trace, snapshots, Redis or core pinning, and they accept any timestamp.
        """
        no_storage = dict.fromkeys(["trace_dir", "snapshot_dir", "redis_url"])
        return msgspec.structs.replace(
            self, **no_storage, pin_cores=False, max_skew_seconds=ANY_TIME
        )

    def __repr__(self) -> str:
        secrets = {name: "..." for name in _SECRETS if getattr(self, name)}
        return f"Settings({msgspec.structs.asdict(self) | secrets})"


def _parse_setting(name: str, value: Any) -> Any:
    if name in _PATHS and isinstance(value, str | os.PathLike):
        return str(Path(value).expanduser().absolute())  # replicas have another working directory
    if name in ("rungs", "canary_steps", "model") and isinstance(value, str):
        return value.replace(",", " ").split()
    if name == "trace_reasons" and isinstance(value, str):  # an action's name may have spaces
        return [action.strip() for action in value.split(",")]
    if name == "api_key" and isinstance(value, list | tuple):
        return " ".join(value) if all(isinstance(key, str) for key in value) else value
    if name == "stage_budgets_ms" and isinstance(value, str):
        pairs = (pair.partition("=") for pair in value.split(",") if pair.strip())
        return {stage.strip(): budget.strip() for stage, _, budget in pairs}
    return value


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
