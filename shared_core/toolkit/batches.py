"""For tools: a batch's columns, and the stages that work on them without a bundle."""

from shared_core.native.arrays import Floats, Matrix, Rows, Scores
from shared_core.stages.arbiter.arbiter import Arbiter, best_classes, make_selector
from shared_core.stages.arbiter.decisions import BatchDecisions
from shared_core.stages.batch import (
    CONFLICT,
    EXACT,
    FALLBACK,
    INVALID,
    LEARNED,
    MODEL,
    NO_ACTION,
    PENDING,
    RULE,
    UNAVAILABLE,
    Batch,
    Outcomes,
)
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.factory import open_cache
from shared_core.stages.cache.known import KnownScores
from shared_core.stages.columns import OUTCOME, Shape
from shared_core.stages.encode.encoder import NumberEncoder
from shared_core.stages.ladder.kernels import accept
from shared_core.system.forks import work_lock

__all__ = [
    "CONFLICT",
    "EXACT",
    "FALLBACK",
    "INVALID",
    "LEARNED",
    "MODEL",
    "NO_ACTION",
    "OUTCOME",
    "PENDING",
    "RULE",
    "UNAVAILABLE",
    "Arbiter",
    "Batch",
    "BatchDecisions",
    "CacheSpec",
    "Floats",
    "KnownScores",
    "Matrix",
    "NumberEncoder",
    "Outcomes",
    "Rows",
    "Scores",
    "Shape",
    "accept",
    "best_classes",
    "make_selector",
    "open_cache",
    "work_lock",
]
