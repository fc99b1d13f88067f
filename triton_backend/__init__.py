"""A bundle as a model of Triton's Python backend. See `docs/triton.md`."""

from triton_backend.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
