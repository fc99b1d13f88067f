"""Serve classifiers with rules, a cache and fallbacks, in process or on a serving platform."""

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
    from laya_plugins.build.backfill.backfill import backfill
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
    "backfill",
    "pack",
    "train",
]

# These are imported on first use, so a program that only needs `Client` does not load Numba or
# ONNX Runtime.
_LAZY_IMPORTS = {
    "AsyncClient": "laya_plugins.client.clients",
    "Client": "laya_plugins.client.clients",
    "Decision": "shared_core.api.decision",
    "Decisions": "shared_core.api.decision",
    "Explanation": "shared_core.api.explanation",
    "LayaClassifier": "laya_plugins.classifier.estimator",
    "Runtime": "shared_core.toolkit.pipelines",
    "backfill": "laya_plugins.build.backfill.backfill",
    "pack": "laya_plugins.build.pack.pack",
    "train": "laya_plugins.build.train.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
