"""For tools: the model compiler. The first import compiles its kernels, which takes seconds."""

from shared_core.models.compiled.rung import compile_graph, try_gpu

__all__ = ["compile_graph", "try_gpu"]
