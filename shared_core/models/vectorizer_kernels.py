"""Weighing a text's terms, and multiplying the weights by a sparse matrix."""

import math
from typing import Final

import numpy as np

from shared_core.native.arrays import Floats, Ints
from shared_core.native.jit import inline, kernel

L1: Final = 1
L2: Final = 2
NORMS = {None: 0, "l1": L1, "l2": L2}


@inline
def _rounded(value: float, single: bool) -> float:
    return float(np.float32(value)) if single else value


@kernel
def project(
    found: Ints,
    binary: bool,
    sublinear: bool,
    norm: int,
    single: bool,
    idf: Floats,
    starts: Ints,
    columns: Ints,
    factors: Floats,
    weights: Floats,
    out: Floats,
) -> None:
    """Add to `out` one text's weights, times the CSR matrix `starts`, `columns`, `factors`.

    `found` is sorted, with a term's position in the vocabulary for each time that it occurs, or -1
    for a term that is not there. `weights` is scratch, as long as `found`.
    """
    count, total = 0, 0.0
    for at, term in enumerate(found):
        weights[at], count = 0.0, count + 1
        if at + 1 < len(found) and found[at + 1] == term:
            continue
        if term >= 0:
            frequency = 1.0 if binary else float(count)
            if sublinear:
                frequency = _rounded(_rounded(math.log(frequency), single) + 1, single)
            weight = weights[at] = _rounded(frequency * idf[term], single)
            total += _rounded(weight * weight, single) if norm == L2 else abs(weight)
        count = 0
    length = math.sqrt(total) if norm == L2 else total if norm == L1 else 1.0
    for at, term in enumerate(found):
        if weights[at]:
            weight = _rounded(weights[at] / length, single)
            for entry in range(starts[term], starts[term + 1]):
                out[columns[entry]] += weight * factors[entry]
