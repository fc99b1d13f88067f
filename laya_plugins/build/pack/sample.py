"""The user's sample data, both as records for the bundle and in the form that the model takes.

Nothing here uses a bundle's parsing or encoding, because a bug there would then affect both sides
of the parity test. A file or a list of records has no dtypes, so they are inferred as pandas would.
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
from laya_plugins.io.options import ReadOptions
from laya_plugins.io.samples import MAX_SAMPLE_ROWS, read_sample

MAX_UNNAMED_COLUMNS = 100
"""An unnamed array with more columns than this becomes one vector feature, as a .npy file does."""
MAX_CELLS = 20_000_000
"""The most cells to read from a sparse matrix, because it is converted to a dense one."""

_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class DataSample:
    """The sample as a DataFrame, with what is needed to restore its original form."""

    frame: pd.DataFrame
    matrix: Any = None
    """The user's original array or sparse matrix, if `frame` holds its rows."""
    is_array: bool = False
    is_sparse: bool = False
    preserves_none: bool = True
    """Whether missing values are still `None` or NaN as in training. A file loses this."""
    raw_cells: pd.DataFrame | None = None
    """For a file: its cells before type inference, in which "NA" is still a string."""

    @classmethod
    def open(cls, data: Any, names: Sequence[str] | None, options: ReadOptions) -> "DataSample":
        """Read `data` in any form that `pack` accepts. `names` are the model's input names."""
        if is_file := isinstance(data, str | os.PathLike):
            is_typed = Path(data).suffix == ".parquet" and Path(data).is_file()
            data = _read_parquet(Path(data)) if is_typed else read_sample(Path(data), options)
        if sparse.issparse(data):
            data = data.tocsr()[: min(MAX_SAMPLE_ROWS, max(1, MAX_CELLS // data.shape[1]))]
        elif isinstance(data, list) and data and not isinstance(data[0], dict | str):
            data = _array(data)
        frame = to_frame(data, names)
        if sparse.issparse(data) or (isinstance(data, np.ndarray) and data.ndim == 2):
            return cls(frame, data[: len(frame)], True, sparse.issparse(data))
        if not isinstance(data, list):
            return cls(frame, preserves_none=not is_file)
        typed = frame.apply(_infer_dtype) if is_file else frame
        return cls(typed, preserves_none=False, raw_cells=frame if is_file else None)

    def with_rows(self, frame: pd.DataFrame) -> "DataSample":
        """Return a sample of other records, to be given to the model in the same form."""
        return dataclasses.replace(
            self, frame=frame.reset_index(drop=True), matrix=None, raw_cells=None
        )

    def keep_literal_strings(self, name: str, known: Collection[Any] | None = None) -> None:
        """Keep strings such as "NA" in a file's column, instead of reading them as missing.

        If `known` is not `None`, only the strings in it are kept.
        """
        if self.raw_cells is not None:
            cells = self.raw_cells[name].astype(object)
            is_literal = cells.map(lambda c: isinstance(c, str) and (known is None or c in known))
            if is_literal.any():
                self.frame[name] = cells.where(is_literal, self.frame[name]).infer_objects()

    def dtype(self, column: InferredColumn) -> np.dtype[Any]:
        """Return the dtype that NumPy would use for the column."""
        if column.type == "vector":
            return np.dtype(np.float32 if column.is_fp32 else np.float64)
        dtype = self.frame[column.name].dtype if not column.absent_error else None
        dtype = getattr(dtype, "numpy_dtype", dtype)
        return dtype if isinstance(dtype, np.dtype) and dtype.kind in "fiub" else np.dtype(object)

    def texts(self, column: InferredColumn) -> list[str]:
        return self._as_trained(column).tolist()  # type: ignore[no-any-return]

    def as_frame(
        self, columns: Sequence[InferredColumn], names: Sequence[str] | None = None
    ) -> Any:
        pairs = zip(columns, names or [column.name for column in columns], strict=True)
        return pd.DataFrame({name: self._as_trained(c) for c, name in pairs if not c.absent_error})

    def as_model_input(self, columns: Sequence[InferredColumn], names: Sequence[str] | None) -> Any:
        """Return what the user would pass to the model: a DataFrame if it has input names, and
        otherwise a matrix.
        """
        if self.is_sparse:
            return (
                self.matrix
                if self.matrix is not None
                else sparse.csr_matrix(self.as_array(columns))
            )
        if names and len(names) > len(columns):  # the model names each element of a vector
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
        """Return the column with the types and missing values that it had in training."""
        cells = self.frame[column.name]
        if not column.in_model:
            return cells
        if column.type == "text":
            return cells.astype(object).where(cells.notna(), "").map(_to_string)
        if column.type in ("number", "bool") and cells.dtype in (object, "category"):
            return _as_numbers(cells, column)
        if column.type != "category":
            return cells
        cells = _cast_to_category_type(cells, column.values)
        if not self.preserves_none and column.missing_value is None:
            cells = cells.astype(object).where(cells.notna(), None)
        if column.categories is not None:
            cells = cells.astype("category")
        if column.categories:  # this has no effect if the dtype is already that of training
            cells = cells.cat.set_categories(column.categories)
        return cells


def to_frame(data: Any, names: Any, max_rows: int = MAX_SAMPLE_ROWS) -> pd.DataFrame:
    """Convert records, an array or a file to a DataFrame. Nested objects become dotted columns."""
    if isinstance(data, str | os.PathLike):
        data = read_sample(Path(data), ReadOptions(), max_rows)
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
            names = [f"x{index}" for index in range(data.shape[1])]
        is_vector = names[0] == "x0" and (
            isinstance(data, np.memmap) or len(names) > MAX_UNNAMED_COLUMNS
        )
        data = (
            pd.DataFrame({"vector": list(np.array(data[:max_rows]))})
            if is_vector
            else pd.DataFrame(data, columns=names).infer_objects()
        )
    frame = pd.json_normalize(data) if isinstance(data, list) else pd.DataFrame(data)
    if frame.columns.nlevels > 1:
        raise UsageError("the data's columns have several levels; give each column one name")
    if frame.empty or frame.columns.has_duplicates:
        raise UsageError("the data is empty or repeats a column; give a sample of real records")
    return frame[:max_rows].reset_index(drop=True).rename(columns=str).copy()


def _array(rows: list[Any]) -> Any:
    array = np.array(rows)
    return np.array(rows, object) if array.dtype.kind == "U" else array


def _read_parquet(path: Path) -> Any:
    """Read a Parquet file with the dtypes that pandas saved, unless it has nested objects."""
    records = read_sample(path, ReadOptions())
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        if not records or any(isinstance(value, dict) for value in records[0].values()):
            return pd.json_normalize(records)
        return next(file.iter_batches(MAX_SAMPLE_ROWS)).to_pandas()


def _infer_dtype(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind == "f":
        is_whole = (cells % 1 == 0).all() and (cells.abs() < 2**53).all()
        return cells.astype(np.int64) if is_whole else cells
    cells = cells.mask(cells.map(lambda cell: isinstance(cell, str) and cell in MISSING_TO_PANDAS))
    booleans = cells.map(
        lambda cell: _BOOLEANS.get(cell.lower()) if isinstance(cell, str) else None
    )
    if booleans.count() == cells.count():
        return booleans.where(booleans.notna(), np.nan).infer_objects()
    return cells


def _as_numbers(cells: pd.Series, column: InferredColumn) -> pd.Series:
    if column.type == "number":
        return pd.to_numeric(cells.astype(object))
    if column.categories is not None:
        return cells.astype("category")
    return cells.astype(object).map(
        lambda c: _BOOLEANS.get(c.strip().lower()) if isinstance(c, str) else c
    )


def _cast_to_category_type(cells: pd.Series, known: Sequence[Any]) -> pd.Series:
    """Convert cells to the type of the `known` values: 7 and "7" are equal only in a file."""
    present = cells.dropna()
    if not len(present) or len({isinstance(value, str) for value in known}) > 1:
        return cells
    if isinstance(known[0], str) and not isinstance(present.iloc[0], str):
        return cells.astype(object).map(_to_string, na_action="ignore")
    if not isinstance(known[0], str) and isinstance(present.iloc[0], str):
        return pd.to_numeric(cells.astype(object))
    return cells


def _to_string(cell: Any) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
