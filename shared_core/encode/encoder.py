"""The encode stage, for one input tensor of a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shared_core.arrays import Rows
from shared_core.batch import Batch
from shared_core.bundle import manifest
from shared_core.encode import kernels
from shared_core.parse.fields import Field

NONE_OF_THEM = "\0unlisted"


class NumberEncoder:
    """Some fields, side by side in one tensor of numbers."""

    def __init__(self, fields: Sequence[Field], dtype: DTypeLike) -> None:
        self._steps = np.array([_step(field) for field in fields], kernels.STEP)
        self.widths = dict(
            zip([f.name for f in fields], self._steps["width"].tolist(), strict=True)
        )
        self.width: int = sum(self.widths.values())
        self._dtype = np.dtype(dtype)
        self._written_as = np.dtype(np.float32 if self._dtype == np.float32 else np.float64)
        self._encode: Any = kernels.encode32 if self._dtype == np.float32 else kernels.encode64

    def __call__(self, batch: Batch, rows: Rows) -> NDArray[Any]:
        out = np.empty((len(rows), self.width), self._written_as)
        self._encode(self._steps, batch.values, rows, out)
        if self._dtype is self._written_as:
            return out
        with np.errstate(invalid="ignore", over="ignore"):
            return out.astype(self._dtype)


class StringEncoder:
    """Categories as their strings, for a graph that encodes them itself."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.widths = dict.fromkeys((field.name for field in fields), 1)
        self.width = len(fields)
        self._slots = [field.slot for field in fields]
        # The last, which -1 picks, is for the unlisted: the cache takes them all to be one.
        self._strings = [
            np.array([*map(str, field.feature.values), NONE_OF_THEM], object) for field in fields
        ]

    def __call__(self, batch: Batch, rows: Rows) -> NDArray[Any]:
        codes = np.nan_to_num(batch.values[rows][:, self._slots], nan=-1).astype(np.intp)
        return np.stack([strings[codes[:, i]] for i, strings in enumerate(self._strings)], axis=1)


def _step(field: Field) -> tuple[int, int, int, float, float]:
    match field.feature:
        case manifest.Number(mean=mean, std=std) if (mean, std) != (0, 1):
            return kernels.SCALE, field.slot, 1, mean, std
        case manifest.Category(encoding="one-hot", values=values):
            return kernels.ONE_HOT, field.slot, len(values), 0, 1
        case _:
            return kernels.COPY, field.slot, field.width, 0, 1
