"""For tools: the client's side of the gRPC protocol. It does not load Numba or ONNX Runtime."""

from shared_core.protocol import calls, open_inference
from shared_core.stages.parse import forms

__all__ = ["calls", "forms", "open_inference"]
