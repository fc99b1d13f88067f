"""For tools: the model compiler. The first import compiles its kernels, which takes seconds."""

from shared_core.models.compiled.network import Network
from shared_core.models.compiled.rung import compile_graph
from shared_core.models.compiled.trees.forest import Forest

__all__ = ["Forest", "Network", "compile_graph"]
