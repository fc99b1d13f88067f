"""Weighting a text's terms, and multiplying the weights by a sparse matrix."""

import math
from typing import Final

import numpy as np

from shared_core.native.arrays import Floats, Ints
from shared_core.native.jit import inline, kernel

L1: Final = 1
L2: Final = 2
NORMS = {None: 0, "l1": L1, "l2": L2}


@inline
def _rounded(value: float, is_float32: bool) -> float:
    return float(np.float32(value)) if is_float32 else value


@kernel
def project(
    term_ids: Ints,
    binary: bool,
    sublinear: bool,
    norm: int,
    is_float32: bool,
    idf: Floats,
    starts: Ints,
    columns: Ints,
    factors: Floats,
    weights: Floats,
    out: Floats,
) -> None:
    """Add to `out` one text's weights, times the CSR matrix `starts`, `columns`, `factors`.

    `term_ids` is sorted, and has a term's position in the vocabulary for each occurrence, or -1 for
    an unknown term. `weights` is scratch of the same length. `is_float32` rounds each step to FP32.
    """
    count, total = 0, 0.0
    for i, term in enumerate(term_ids):
        weights[i], count = 0.0, count + 1
        if i + 1 < len(term_ids) and term_ids[i + 1] == term:
            continue
        if term >= 0:
            frequency = 1.0 if binary else float(count)
            if sublinear:
                frequency = _rounded(_rounded(math.log(frequency), is_float32) + 1, is_float32)
            weight = weights[i] = _rounded(frequency * idf[term], is_float32)
            total += _rounded(weight * weight, is_float32) if norm == L2 else abs(weight)
        count = 0
    length = math.sqrt(total) if norm == L2 else total if norm == L1 else 1.0
    for i, term in enumerate(term_ids):
        if weights[i]:
            weight = _rounded(weights[i] / length, is_float32)
            for entry in range(starts[term], starts[term + 1]):
                out[columns[entry]] += weight * factors[entry]
