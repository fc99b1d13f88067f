"""For tools: the tree compiler. Importing it compiles its kernels, which takes seconds at first."""

from shared_core.models.compiled.rung import compile_graph

__all__ = ["compile_graph"]
