"""The rule compiler: from text, through a graph of shared conditions, to tables of bitsets.

`syntax` parses the text. `values`, `atoms` and `conditions` check types and build the `graph`.
`program` converts the graph to arrays, and `kernels` runs them. `policy` combines these steps for
one bundle.
"""
