"""From a trained model to one ONNX graph, by composition: any step works inside any wrapper.

`inputs` is what the graph reads of a record, and `features` is what passes between steps. A
transformer maps `Features` to `Features`, and an estimator maps them to `Outputs`.
"""
