"""The types that users see. Importing them loads neither Numba nor ONNX Runtime."""
