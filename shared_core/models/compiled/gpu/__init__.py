"""The CUDA back end of a listing, which is the `cuda` rung of a tree model.

Importing its modules imports `numba-cuda`, which the `gpu` extra installs.
"""
