"""The network's architecture and the training options, with their validation."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from laya_plugins.errors import UsageError

Head = Literal["classes", "score", "continuous"]
ConfigT = TypeVar("ConfigT", bound=msgspec.Struct)


class NetworkConfig(msgspec.Struct, frozen=True, kw_only=True):
    head: Head = "classes"
    outputs: int = 1
    width: Annotated[int, Meta(ge=8, le=1024)] = 64
    num_experts: Annotated[int, Meta(ge=1, le=64)] = 8
    router_top_k: Annotated[int, Meta(ge=1)] = 2
    num_iterations: Annotated[int, Meta(ge=1, le=16)] = 2

    def __post_init__(self) -> None:
        if self.router_top_k > self.num_experts:
            raise ValueError(f"router_top_k is above num_experts, {self.num_experts}; lower it")


class TrainingConfig(msgspec.Struct, frozen=True, kw_only=True):
    epochs: Annotated[int, Meta(ge=0)] = 60
    validation_share: Annotated[float, Meta(gt=0, le=0.5)] = 0.15
    review_share: Annotated[float, Meta(ge=0, lt=1)] = 0.05
    target_error: Annotated[float, Meta(ge=0, le=1)] | None = None
    anchor: Annotated[float, Meta(ge=0, le=1000)] = 0.1
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0


def with_overrides(base: ConfigT, **overrides: Any) -> ConfigT:
    """Return `base` with the overrides that are not `None`. An invalid one raises `UsageError`."""
    values = msgspec.structs.asdict(base) | {k: v for k, v in overrides.items() if v is not None}
    try:
        return msgspec.convert(values, type(base))
    except msgspec.ValidationError as error:
        reason, _, name = str(error).rstrip("`").partition(" - at `$.")
        raise UsageError(f"{name}: {reason}" if name else reason) from None
