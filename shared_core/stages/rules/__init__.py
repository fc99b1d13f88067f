"""The rule language: from text, through a graph of shared conditions, to tables of bitsets.

`syntax` parses. `values` and `conditions` check types and build the `graph`, `program` lays it out
in arrays, and `kernels` runs them. `policy` ties these together for one bundle.
"""
