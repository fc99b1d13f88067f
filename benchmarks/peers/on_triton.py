"""A no-op baseline: a `model.py` that returns a fixed response."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list) -> list:
        action = np.array([[b"allow"]], object)
        return [triton.InferenceResponse([triton.Tensor("action", action)]) for _ in requests]
