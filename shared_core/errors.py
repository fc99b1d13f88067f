"""Pickles written by the first release name this module. The code is in `shared_core.api`."""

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

__all__ = [
    "BundleError",
    "DeadlineExceeded",
    "InvalidInput",
    "LayaError",
    "Overloaded",
    "RuleConflict",
    "Unauthorized",
    "Unavailable",
    "UnknownModel",
]
