"""The user's sample of data: as records for the bundle, and as its owner holds it for the model.

Nothing here uses a bundle's parsing or encoding, or an error there would be on both sides of the
proof. A file or a list of records has no dtypes, so those are restored as pandas reads them.
"""

import dataclasses
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.errors import UsageError
from laya_plugins.io.numbers import MISSING_TO_PANDAS
from laya_plugins.io.options import Options
from laya_plugins.io.samples import MAX_SAMPLE_ROWS, read_sample

MAX_UNNAMED = 100
"""A .npy file is one vector, and so is an array with more columns than this."""
MAX_CELLS = 20_000_000
"""Of a sparse matrix, which is made dense."""

_TRUTH = {"true": True, "false": False}


@dataclass(frozen=True)
class DataSample:
    frame: pd.DataFrame
    matrix: Any = None
    """The user's own array or sparse matrix, if these are its rows."""
    is_array: bool = False
    is_sparse: bool = False
    keeps_none: bool = True
    """Whether a gap is `None` or NaN as it was in training, which no file remembers."""
    spelt: pd.DataFrame | None = None
    """Of a file: its cells as they are written there."""

    @classmethod
    def open(cls, data: Any, names: Sequence[str] | None, options: Options) -> "DataSample":
        if is_file := isinstance(data, str | os.PathLike):
            is_typed = Path(data).suffix == ".parquet" and Path(data).is_file()
            data = _read_parquet(Path(data)) if is_typed else read_sample(Path(data), options)
        if sparse.issparse(data):
            data = data.tocsr()[: min(MAX_SAMPLE_ROWS, max(1, MAX_CELLS // data.shape[1]))]
        elif isinstance(data, list) and data and not isinstance(data[0], dict | str):
            data = _array(data)
        frame = open_frame(data, names)
        if sparse.issparse(data) or (isinstance(data, np.ndarray) and data.ndim == 2):
            return cls(frame, data[: len(frame)], True, sparse.issparse(data))
        if not isinstance(data, list):
            return cls(frame, keeps_none=not is_file)
        typed = frame.apply(_as_pandas_reads) if is_file else frame
        return cls(typed, keeps_none=False, spelt=frame if is_file else None)

    def with_rows(self, frame: pd.DataFrame) -> "DataSample":
        """Other records, in the same form."""
        return dataclasses.replace(
            self, frame=frame.reset_index(drop=True), matrix=None, spelt=None
        )

    def keep_spellings(self, name: str, known: Collection[Any] | None = None) -> None:
        """In a file, take a word such as NA as it is written: any, or those that are `known`."""
        if self.spelt is not None:
            cells = self.spelt[name].astype(object)
            kept = cells.map(lambda c: isinstance(c, str) and (known is None or c in known))
            if kept.any():
                self.frame[name] = cells.where(kept, self.frame[name]).infer_objects()

    def dtype(self, column: InferredColumn) -> np.dtype[Any]:
        """The one that NumPy would hold a column in."""
        if column.type == "vector":
            return np.dtype(np.float32 if column.single else np.float64)
        dtype = self.frame[column.name].dtype if not column.absence else None
        dtype = getattr(dtype, "numpy_dtype", dtype)
        return dtype if isinstance(dtype, np.dtype) and dtype.kind in "fiub" else np.dtype(object)

    def texts(self, column: InferredColumn) -> list[str]:
        return self._as_trained(column).tolist()  # type: ignore[no-any-return]

    def as_frame(
        self, columns: Sequence[InferredColumn], names: Sequence[str] | None = None
    ) -> Any:
        pairs = zip(columns, names or [column.name for column in columns], strict=True)
        return pd.DataFrame({name: self._as_trained(c) for c, name in pairs if not c.absence})

    def as_given(self, columns: Sequence[InferredColumn], names: Sequence[str] | None) -> Any:
        """What the user would pass to a model: a DataFrame if it has names, and else a matrix."""
        if self.is_sparse:
            return (
                self.matrix
                if self.matrix is not None
                else sparse.csr_matrix(self.as_array(columns))
            )
        if names and len(names) > len(columns):  # it names each element of a vector
            return pd.DataFrame(self.as_array(columns), columns=list(names))
        if names or any(column.categories is not None for column in columns):
            return self.as_frame(columns, names)
        if self.matrix is not None and self.matrix.shape[1] == sum(c.size for c in columns):
            return np.array(self.matrix)
        return self.as_array(columns)

    def as_array(self, columns: Sequence[InferredColumn]) -> Any:
        parts = [
            column.numbers(self.frame).astype(self.dtype(column))
            if column.type == "vector"
            else self._as_trained(column).to_numpy()[:, None]
            for column in columns
        ]
        return np.hstack(parts)

    def _as_trained(self, column: InferredColumn) -> pd.Series:
        cells = self.frame[column.name]
        if not column.in_model:
            return cells
        if column.type == "text":
            return cells.astype(object).where(cells.notna(), "").map(_name)
        if column.type in ("number", "bool") and cells.dtype in (object, "category"):
            return _as_numbers(cells, column)
        if column.type != "category":
            return cells
        cells = _of_known_type(cells, column.values)
        if not self.keeps_none and column.gap is None:
            cells = cells.astype(object).where(cells.notna(), None)
        if column.categories is not None:
            cells = cells.astype("category")
        if column.categories:  # which leaves the dtype of training as it is
            cells = cells.cat.set_categories(column.categories)
        return cells


def open_frame(data: Any, names: Any, most: int = MAX_SAMPLE_ROWS) -> pd.DataFrame:
    """Records, an array or a file as a DataFrame, with nested objects as dotted columns."""
    if isinstance(data, str | os.PathLike):
        data = read_sample(Path(data), Options(), most)
    if hasattr(data, "toarray"):
        data = data.toarray()
    if isinstance(data, list) and data and not isinstance(data[0], dict):
        data = pd.DataFrame({"text": data}) if isinstance(data[0], str) else _array(data)
    if isinstance(data, pd.Series) and data.name is None:
        data = data.rename("text")
    if isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind in "OU":
        data = pd.DataFrame({"text": data})
    if isinstance(data, np.ndarray):
        if data.ndim != 2:
            raise UsageError(f"the data has shape {list(data.shape)}; expected [rows, features]")
        if not (names and len(names) == data.shape[1]):
            names = [f"x{at}" for at in range(data.shape[1])]
        is_vector = names[0] == "x0" and (isinstance(data, np.memmap) or len(names) > MAX_UNNAMED)
        data = (
            pd.DataFrame({"vector": list(np.array(data[:most]))})
            if is_vector
            else pd.DataFrame(data, columns=names).infer_objects()
        )
    frame = pd.json_normalize(data) if isinstance(data, list) else pd.DataFrame(data)
    if frame.columns.nlevels > 1:
        raise UsageError("the data's columns have several levels; give each column one name")
    if frame.empty or frame.columns.has_duplicates:
        raise UsageError("the data is empty or repeats a column; give a sample of real records")
    return frame[:most].reset_index(drop=True).rename(columns=str).copy()


def _array(rows: list[Any]) -> Any:
    array = np.array(rows)
    return np.array(rows, object) if array.dtype.kind == "U" else array


def _read_parquet(path: Path) -> Any:
    """With the dtypes that pandas saved, unless it has nested objects."""
    records = read_sample(path, Options())
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        if not records or any(isinstance(value, dict) for value in records[0].values()):
            return pd.json_normalize(records)
        return next(file.iter_batches(MAX_SAMPLE_ROWS)).to_pandas()


def _as_pandas_reads(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind == "f":
        is_whole = (cells % 1 == 0).all() and (cells.abs() < 2**53).all()
        return cells.astype(np.int64) if is_whole else cells
    cells = cells.mask(cells.map(lambda cell: isinstance(cell, str) and cell in MISSING_TO_PANDAS))
    truths = cells.map(lambda cell: _TRUTH.get(cell.lower()) if isinstance(cell, str) else None)
    if truths.count() == cells.count():
        return truths.where(truths.notna(), np.nan).infer_objects()
    return cells


def _as_numbers(cells: pd.Series, column: InferredColumn) -> pd.Series:
    if column.type == "number":
        return pd.to_numeric(cells.astype(object))
    if column.categories is not None:
        return cells.astype("category")
    return cells.astype(object).map(
        lambda c: _TRUTH.get(c.strip().lower()) if isinstance(c, str) else c
    )


def _of_known_type(cells: pd.Series, known: Sequence[Any]) -> pd.Series:
    """A file cannot tell 7 from "7", and the model can."""
    present = cells.dropna()
    if not len(present) or len({isinstance(value, str) for value in known}) > 1:
        return cells
    if isinstance(known[0], str) and not isinstance(present.iloc[0], str):
        return cells.astype(object).map(_name, na_action="ignore")
    if not isinstance(known[0], str) and isinstance(present.iloc[0], str):
        return pd.to_numeric(cells.astype(object))
    return cells


def _name(cell: Any) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
