"""The `compiled` rung, which runs trees, small networks and the arithmetic around them as kernels.

`translation` turns the graph into a `listing`: steps over *registers*, an FP64 array of
`[registers, rows]`. A step is some arithmetic, an ensemble of `trees` or a `network`. `program`
lays the steps out for the CPU, and `gpu` for the `cuda` rung. `rung` checks either against ONNX
Runtime before it is used.
"""
