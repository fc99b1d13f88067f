"""For tools: the parts of the similarity cache."""

from shared_core.stages.cache.inputs import TextReader
from shared_core.stages.cache.similar.scale import (
    OPEN_VOCABULARY,
    ScaledColumn,
    ScaleSample,
    sample_from_scores,
)
from shared_core.stages.cache.similar.scale_kernels import NUMBER
from shared_core.stages.cache.similar.space import Space
from shared_core.stages.cache.similar.texts import MinHashes, TextColumn

__all__ = [
    "NUMBER",
    "OPEN_VOCABULARY",
    "MinHashes",
    "ScaleSample",
    "ScaledColumn",
    "Space",
    "TextColumn",
    "TextReader",
    "sample_from_scores",
]
