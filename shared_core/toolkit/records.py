"""For tools: parsing and encoding records."""

from shared_core.stages.encode.encoder import UNLISTED_PLACEHOLDER, NumberEncoder
from shared_core.stages.parse import documents, scalars
from shared_core.stages.parse.documents import parents
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.layout import build_fields
from shared_core.stages.parse.parser import Parser
from shared_core.stages.parse.vocabulary import CATBOOST_STEP, catboost_hash, fold, trim, vocabulary

__all__ = [
    "CATBOOST_STEP",
    "UNLISTED_PLACEHOLDER",
    "Field",
    "NumberEncoder",
    "Parser",
    "build_fields",
    "catboost_hash",
    "documents",
    "fold",
    "parents",
    "scalars",
    "trim",
    "vocabulary",
]
