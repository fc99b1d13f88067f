"""The only code that touches the internals of Numba and LLVM."""
