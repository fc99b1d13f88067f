"""The `compiled` rung: a graph of tree ensembles, and the arithmetic around them, as kernels.

`translation` reads the graph into steps over *registers*, `[registers, rows]` of FP64. `ensemble`
reads an operator's trees, `forest` lays them out, and `rung` checks the result before it is used.
"""
