"""Converts a trained model to one ONNX graph. Any step can be nested inside any wrapper.

`inputs` defines what the graph reads from a record, and `features` defines the data that passes
between steps. A transformer's converter maps `Features` to `Features`, and an estimator's converter
maps `Features` to `GraphOutputs`.
"""
