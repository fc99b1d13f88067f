"""`Forest`: the program step for a tree ensemble, which chooses a kernel for each batch size."""

import math
from typing import cast

import numpy as np

from shared_core.models.compiled.trees import across_trees, bins, bit_sliced, symmetric, walk
from shared_core.models.compiled.trees.binned import BinnedTrees, SymmetricTrees
from shared_core.models.compiled.trees.ensemble import Ensemble
from shared_core.native.arrays import Floats, IntMatrix, Ints, Matrix
from shared_core.native.calls import MAX_ROWS, Call, Integer, Scratch, View, round_up
from shared_core.native.jit import kernel
from shared_core.native.vectors import LANES
from shared_core.stages.encode.encoder import Placement


class Forest:
    """Reads the registers `inputs`, and adds the trees' sums to those from `first_output` on.

    It has one kernel for a few rows and, if that is faster, another for `bulk_rows` or more. The
    choice rests on estimates, and not on timing, so that it is the same at every load.
    """

    def __init__(self, ensemble: Ensemble, inputs: Ints, first_output: int) -> None:
        binning = bins.Binning(ensemble, inputs)
        trees = BinnedTrees(ensemble, binning)
        self._searches, self._columns = (binning.searches, binning.keys), max(binning.columns, 1)
        self._scaling = trees.offset, trees.step, first_output

        form = SymmetricTrees.of(trees)
        walk_cycles, across_cycles = (
            walk.cycles_per_row(trees),
            across_trees.cycles_per_row(trees, form),
        )
        self._walks = walk_cycles <= across_cycles
        self._for_few = walk.bind(trees) if self._walks else across_trees.bind(trees, form)

        per_call, per_vector = symmetric.cycles(trees, form) if form else bit_sliced.cycles(trees)
        per_row = min(walk_cycles, across_cycles)
        faster_sizes = (
            rows
            for rows in range(2, MAX_ROWS + 1)
            if per_call + per_vector * math.ceil(rows / LANES) < per_row * rows
        )
        self.bulk_rows = next(faster_sizes, MAX_ROWS + 1)
        self._for_bulk: symmetric.Layout | bit_sliced.Layout | None = None
        if self.bulk_rows <= MAX_ROWS:
            self._for_bulk = symmetric.Layout(trees, form) if form else bit_sliced.Layout(trees)

    def calls(self, scratch: Scratch, source: Placement, registers: View) -> list[Call]:
        """Describe the step. `registers` is `[registers, rows]`."""
        rows = cast(Integer, registers.shape[1])
        # The extra cache line keeps the outputs of one row from competing for a cache set.
        sums = scratch.array(np.int64, len(self._scaling[0]), MAX_ROWS + 8)
        is_few, is_bulk = rows < self.bulk_rows, rows >= self.bulk_rows
        row_bins = scratch.array(np.uint8, self.bulk_rows - 1, round_up(self._columns, LANES))
        row_bins = row_bins.first(rows)
        leaves = [] if self._walks else [scratch.array(np.uint8, LANES)]
        calls = [
            Call(start_sums, self._scaling[0], rows, sums),
            Call(bins.bin_by_row, *self._searches, registers, row_bins, when=is_few),
            Call(self._for_few, row_bins, *leaves, sums, when=is_few),
        ]
        if self._for_bulk:
            ranks = scratch.array(np.int32, rows)
            column_bins = scratch.array(np.uint8, self._columns, MAX_ROWS)
            calls += [
                Call(
                    bins.bin_by_column, *self._searches, registers, ranks, column_bins, when=is_bulk
                ),
                self._for_bulk.call(scratch, column_bins, rows, sums, when=is_bulk),
            ]
        return [*calls, Call(add_sums, *self._scaling[1:], sums, registers)]


@kernel
def start_sums(offset: Ints, rows: int, sums: IntMatrix) -> None:
    """Set `sums`, `[outputs, rows or more]`, to each output's offset."""
    for output, start in enumerate(offset):
        for row in range(rows):
            sums[output, row] = start


@kernel
def add_sums(step: Floats, first_output: int, sums: IntMatrix, registers: Matrix) -> None:
    """Add the fixed-point `sums` to the registers from `first_output` on."""
    for output, size in enumerate(step):
        target = registers[first_output + output]
        for row in range(len(target)):
            target[row] += sums[output, row] * size
