"""For tools: the parts of the learned cache. Importing this loads its kernels."""

from shared_core.stages.cache.learned.features import FeatureHasher
from shared_core.stages.cache.learned.storage import write as write_student
from shared_core.stages.cache.learned.student import MAX_EXAMPLES, Student
from shared_core.stages.cache.learned.suggester import examples_of

__all__ = ["MAX_EXAMPLES", "FeatureHasher", "Student", "examples_of", "write_student"]
