"""The encode stage. An encoder builds one input tensor of a model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shared_core.bundle import features
from shared_core.native.arrays import Rows
from shared_core.native.calls import MAX_ROWS, Call, Scratch, View
from shared_core.stages.batch import Batch
from shared_core.stages.encode import kernels
from shared_core.stages.parse.fields import Field

UNLISTED_PLACEHOLDER = "\0unlisted"
_EVERY_ROW = np.arange(MAX_ROWS)


class Block(NamedTuple):
    """Columns that are computed outside the kernel: embeddings, or rows of a lookup table."""

    width: int
    read: Callable[[Batch, Rows], NDArray[Any]]


class Placement(NamedTuple):
    """Where a native call finds an encoded tensor: at `matrix[rows, first_column:]`."""

    matrix: View
    first_column: int
    rows: View


class NumberEncoder:
    """Encodes fields as adjacent columns of one numeric tensor, `[rows, width]`."""

    def __init__(
        self, fields: Sequence[Field], dtype: DTypeLike, blocks: Mapping[Field, Block]
    ) -> None:
        blocks = {**blocks, **{f: _lookup_block(f, f.table) for f in fields if f.table is not None}}
        edges: list[float] = []
        steps = [_encoding_step(field, blocks.get(field), edges) for field in fields]
        self.widths = {field.name: step.width for field, step in zip(fields, steps, strict=True)}
        self.width = sum(self.widths.values())
        starts = np.cumsum([0, *self.widths.values()]).tolist()
        self._blocks = [
            (slice(start, start + blocks[field].width), blocks[field].read)
            for field, start in zip(fields, starts, strict=False)
            if field in blocks
        ]
        self._tables = np.array(_merge_copies(steps), kernels.STEP), np.array(edges, np.float64)
        self._dtype = np.dtype(dtype)
        self._kernel_dtype = np.dtype(np.float32 if self._dtype == np.float32 else np.float64)
        is_copy = self._tables[0]["op"].tolist() == [kernels.COPY]
        self._first_copied_slot = steps[0].slot if is_copy else None
        self.has_blocks = bool(blocks)

    def calls(self, scratch: Scratch, values: View, rows: View) -> tuple[list[Call], Placement]:
        """Describe encoding `values[rows]` as FP64, and say where the result is.

        Features that need no encoding are left where they are. Blocks cannot be described.
        """
        if self._first_copied_slot is not None:
            return [], Placement(values, self._first_copied_slot, rows)
        out = scratch.array(np.float64, *rows.shape, self.width)
        every_row = View.of(_EVERY_ROW).first(*rows.shape)
        encode = Call(partial(kernels.encode64, *self._tables), values, rows, out)
        return [encode], Placement(out, 0, every_row)

    def __call__(self, batch: Batch, rows: Rows) -> NDArray[Any]:
        out = np.empty((len(rows), self.width), self._kernel_dtype)
        self.write(batch, rows, out)
        if self._dtype is self._kernel_dtype:
            return out
        with np.errstate(invalid="ignore", over="ignore"):
            return out.astype(self._dtype)

    def write(self, batch: Batch, rows: Rows, out: NDArray[Any]) -> None:
        """Encode into `out`, which is C-contiguous, and FP32 or FP64."""
        encode = kernels.encode32 if out.itemsize == 4 else kernels.encode64
        encode(*self._tables, batch.values, rows, out)
        for columns, read in self._blocks:
            out[:, columns] = read(batch, rows)


class StringEncoder:
    """Encodes categories as strings, for an ONNX graph that does its own category encoding."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.widths = dict.fromkeys((field.name for field in fields), 1)
        self.width = len(fields)
        self._slots = [field.slot for field in fields]
        # Index -2 is for a missing value. Index -1 is one placeholder for all unlisted values,
        # because the cache treats them as equal.
        self._values = [
            np.array([*map(str, f.listed), "", UNLISTED_PLACEHOLDER], object) for f in fields
        ]

    def __call__(self, batch: Batch, rows: Rows) -> NDArray[Any]:
        codes = np.nan_to_num(batch.values[rows][:, self._slots], nan=-2).astype(np.intp)
        return np.stack([values[codes[:, i]] for i, values in enumerate(self._values)], axis=1)


def _merge_copies(steps: Sequence[kernels.Step]) -> list[tuple[Any, ...]]:
    """Merge each run of adjacent copy steps into one step, which is many times faster."""
    merged = [steps[0]]
    for step in steps[1:]:
        last = merged[-1]
        if last.op == step.op == kernels.COPY and last.slot + last.width == step.slot:
            merged[-1] = last._replace(width=last.width + step.width)
        else:
            merged.append(step)
    return list(map(tuple, merged))


def _lookup_block(field: Field, table: NDArray[Any]) -> Block:
    has_row_for_unlisted = len(table) > len(field.listed)

    def read(batch: Batch, rows: Rows) -> NDArray[Any]:
        codes = batch.values[rows, field.slot]
        table_rows = np.array(table[np.floor(np.nan_to_num(codes)).astype(np.intp)], np.float64)
        if not has_row_for_unlisted:
            table_rows[codes < 0] = 0
        table_rows[np.isnan(codes)] = np.nan
        return table_rows

    return Block(table.shape[1], read)


def _encoding_step(field: Field, block: Block | None, edges: list[float]) -> kernels.Step:
    """Return the encoding step for a field, and append its bucket edges to `edges`."""
    feature, step = field.feature, kernels.Step(kernels.COPY, field.slot, field.width)
    if block:
        return step._replace(op=kernels.SKIP, width=block.width)
    if isinstance(feature, features.Category) and feature.encoding in ("one-hot", "hashed"):
        return step._replace(op=kernels.ONE_HOT, width=feature.size or len(field.listed))
    if field.keeps_unlisted and feature.encoding == "ordinal":
        return step._replace(op=kernels.FLOOR)
    if not isinstance(feature, features.Quantity) or not feature.is_encoded:
        return step
    low, high = feature.clip or (step.low, step.high)
    step = step._replace(low=low, high=high)
    if feature.buckets:
        start, one_hot = len(edges), feature.encoding == "one-hot"
        edges += feature.buckets
        width = len(feature.buckets) + 1 if one_hot else 1
        return step._replace(op=kernels.BUCKET, width=width, first_edge=start, last_edge=len(edges))
    if feature.period:
        return step._replace(op=kernels.CYCLE, width=2, scale=feature.period)
    return step._replace(op=kernels.SCALE, shift=feature.mean, scale=feature.std)
