"""`Program`: a listing, laid out as kernel calls for the CPU."""

from typing import NamedTuple

import numpy as np

from shared_core.models.compiled.arithmetic_kernels import calculate
from shared_core.models.compiled.listing import Instructions, Listing, Step, Trees
from shared_core.models.compiled.network import Network
from shared_core.models.compiled.register_kernels import load_inputs, store_outputs
from shared_core.models.compiled.trees.forest import Forest
from shared_core.native.arrays import Floats, Records
from shared_core.native.calls import MAX_ROWS, Call, Scratch, View
from shared_core.stages.encode.encoder import Placement

MAX_REGISTER_BYTES = 8 << 20
"""Each thread keeps its registers, so a very wide model takes fewer rows in a call."""


class Arithmetic(NamedTuple):
    """The program step for instructions."""

    code: Records
    numbers: Floats

    def calls(self, scratch: Scratch, source: Placement, registers: View) -> list[Call]:
        """Describe the step. `registers` is `[registers, rows]`."""
        return [Call(calculate, *self, registers)]


def _lay_out(step: Step) -> Arithmetic | Forest | Network:
    if isinstance(step, Instructions):
        return Arithmetic(*step)
    return Forest(*step) if isinstance(step, Trees) else Network(*step)


class Program:
    """A compiled graph with one input of `width` columns, and one output of `outputs` columns."""

    def __init__(self, listing: Listing) -> None:
        self.width, self.outputs = listing.width, len(listing.outputs)
        self.steps = list(map(_lay_out, listing.steps))
        self._loading = listing.width if listing.loads_inputs else 0, listing.is_fp32
        self._registers, self._outputs = listing.registers, listing.outputs
        self.max_rows = min(max(MAX_REGISTER_BYTES // (8 * self._registers), 1), MAX_ROWS)
        """The most rows for one call."""

    def calls(self, scratch: Scratch, source: Placement, out: View) -> list[Call]:
        """Describe running the program on an FP64 input. `out` is `[rows, outputs]` and FP32."""
        registers = scratch.array(np.float64, self._registers, *source.rows.shape)
        return [
            Call(load_inputs, *self._loading, *source, registers),
            *(call for step in self.steps for call in step.calls(scratch, source, registers)),
            Call(store_outputs, self._outputs, registers, out),
        ]
