"""For tools: the client's side of the gRPC protocol. It does not load Numba or ONNX Runtime."""

from shared_core.protocol import client_codec, open_inference
from shared_core.stages.parse import forms

__all__ = ["client_codec", "forms", "open_inference"]
