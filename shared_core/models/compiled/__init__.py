"""The `compiled` rung, which runs tree ensembles and the arithmetic around them as kernels.

`translation` turns the graph into steps over *registers*, an FP64 array of `[registers, rows]`.
`ensemble` reads an operator's trees, `forest` lays them out for the kernels, and `rung` checks the
result against ONNX Runtime before it is used.
"""
