"""The `compiled` rung, which runs trees, small networks and the arithmetic around them as kernels.

`translation` turns the graph into a `program`: steps over *registers*, an FP64 array of
`[registers, rows]`. A step is some arithmetic, an ensemble of `trees` or a `network`. `rung` checks
the program against ONNX Runtime before it is used.
"""
