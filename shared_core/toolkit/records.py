"""For tools: parsing and encoding records."""

from shared_core.stages.encode.encoder import NONE_OF_THEM, NumberEncoder
from shared_core.stages.parse import documents, scalars
from shared_core.stages.parse.documents import parents
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.layout import lay_out
from shared_core.stages.parse.parser import Parser
from shared_core.stages.parse.vocabulary import CATBOOST_STEP, catboost_hash, fold, trim, vocabulary

__all__ = [
    "CATBOOST_STEP",
    "NONE_OF_THEM",
    "Field",
    "NumberEncoder",
    "Parser",
    "catboost_hash",
    "documents",
    "fold",
    "lay_out",
    "parents",
    "scalars",
    "trim",
    "vocabulary",
]
