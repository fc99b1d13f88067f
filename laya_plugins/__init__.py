"""Decisions from classifiers in milliseconds: rules, cache and fallbacks, on any platform."""

import importlib
from typing import TYPE_CHECKING, Any

from shared_core.api.errors import (
    BundleError,
    DeadlineExceeded,
    InvalidInput,
    LayaError,
    Overloaded,
    RuleConflict,
    Unauthorized,
    Unavailable,
    UnknownModel,
)

if TYPE_CHECKING:
    from laya_plugins.build.pack.pack import pack
    from laya_plugins.build.train.train import train
    from laya_plugins.classifier.estimator import LayaClassifier
    from laya_plugins.client.clients import AsyncClient, Client
    from shared_core.api.decision import Decision, Decisions
    from shared_core.api.explanation import Explanation
    from shared_core.toolkit.pipelines import Runtime

__all__ = [
    "AsyncClient",
    "BundleError",
    "Client",
    "DeadlineExceeded",
    "Decision",
    "Decisions",
    "Explanation",
    "InvalidInput",
    "LayaClassifier",
    "LayaError",
    "Overloaded",
    "RuleConflict",
    "Runtime",
    "Unauthorized",
    "Unavailable",
    "UnknownModel",
    "pack",
    "train",
]

# Loaded on first use: a caller with only `Client` never pays for Numba or ONNX Runtime.
_HOMES = {
    "AsyncClient": "laya_plugins.client.clients",
    "Client": "laya_plugins.client.clients",
    "Decision": "shared_core.api.decision",
    "Decisions": "shared_core.api.decision",
    "Explanation": "shared_core.api.explanation",
    "LayaClassifier": "laya_plugins.classifier.estimator",
    "Runtime": "shared_core.toolkit.pipelines",
    "pack": "laya_plugins.build.pack.pack",
    "train": "laya_plugins.build.train.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
