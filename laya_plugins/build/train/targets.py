"""Reading the training targets from a table: labels, or pairs of better and worse actions."""

import logging
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from laya_plugins.build.train.config import Head
from laya_plugins.errors import UsageError
from laya_plugins.io.options import column_renamer
from shared_core.api.errors import show, suggest
from shared_core.toolkit.records import fold, scalars

log = logging.getLogger("laya_plugins")

PAIR = ("better", "worse")
MIN_ROWS = 50
MIN_ROWS_PER_CLASS = 5
MAX_NUMERIC_CLASSES = 20


def with_columns(frame: pd.DataFrame, names: Sequence[str], source: str) -> pd.DataFrame:
    """Return the rows that have a value in each of the columns `names`.

    Raises `UsageError`, with `source` in the message, if a column is absent or too few rows are
    left.
    """
    if not set(names) <= set(frame):
        frame = frame.rename(columns=column_renamer(dict.fromkeys(names, "")))
    for name in names:
        if name not in frame:
            raise UsageError(
                f"{source}: there is no column {name!r}; {suggest(name, frame.columns)}"
            )
    is_known = ~frame[list(names)].map(scalars.is_missing).any(axis=1)
    if not is_known.all():
        log.warning(
            "%s: %d rows have no %s, and are left out",
            source,
            (~is_known).sum(),
            " or ".join(names),
        )
    if is_known.sum() < MIN_ROWS:
        raise UsageError(f"{source}: {is_known.sum()} rows are too few; give at least {MIN_ROWS}")
    return frame[is_known]


def head_for(labels: pd.Series) -> Head:
    """Choose the head "score" for a numeric label with many distinct values, or else "classes"."""
    numbers = pd.to_numeric(labels, errors="coerce")
    is_quantity = numbers.notna().mean() > 0.9 and numbers.nunique() > MAX_NUMERIC_CLASSES
    return "score" if is_quantity else "classes"


def name_of(cell: Any) -> str:
    """Return the class name that a cell holds, as a string."""
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    try:
        return scalars.to_name(cell).strip()
    except (TypeError, ValueError):
        raise UsageError(
            f"{show(cell)} is not the name of a class; give a string or a number"
        ) from None


def classes_in(cells: pd.Series, min_rows: int = MIN_ROWS_PER_CLASS) -> list[str]:
    """Return the sorted class names. Raises `UsageError` if there is only one, or one is too rare.

    Labels that differ only in case or spacing are one class, named by its commonest spelling.
    """
    spellings, counts = Counter(map(name_of, cells)), Counter[str]()
    commonest_spelling = {fold(name): name for name, _ in reversed(spellings.most_common())}
    for name, count in spellings.items():
        counts[commonest_spelling[fold(name)]] += count
    if len(counts) < 2:
        raise UsageError(
            f"every label is {show(next(iter(counts)))}; give records of two classes or more"
        )
    if rare := [name for name, count in counts.items() if count < min_rows]:
        raise UsageError(
            f"{len(rare):,} class(es), such as {show(rare[0])}, have too few rows; give "
            f"{min_rows} of each, or merge or drop them. For a quantity, choose the head `score`"
        )
    return sorted(counts)


def codes(cells: pd.Series, classes: Sequence[str]) -> NDArray[np.int64]:
    """Return each cell's index in `classes`. Raises `UsageError` if a cell is not one of them."""
    index_by_name = {fold(name): index for index, name in enumerate(classes)}
    indices = np.array([index_by_name.get(fold(name_of(cell)), -1) for cell in cells])
    for row in np.flatnonzero(indices < 0)[:1].tolist():
        name = name_of(cells.iloc[row])
        raise UsageError(
            f"record {cells.index[row] + 1}: {cells.name} is {show(name)}, which is not one of the "
            f"model's classes; {suggest(name, classes)}"
        )
    return indices


def numbers(cells: pd.Series) -> NDArray[np.float64]:
    """Return the labels as floats. Raises `UsageError` if one is not a number, or all are equal."""
    values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, copy=True)
    for row in np.flatnonzero(~(np.abs(values) < 1e18))[:1].tolist():
        cell = show(cells.iloc[row])
        raise UsageError(
            f"record {cells.index[row] + 1}: {cells.name} is {cell}; expected a number"
        )
    if not values.std():
        raise UsageError(f"every label is {values[0]:g}; there is nothing to learn")
    return values  # type: ignore[no-any-return]


def pairs(frame: pd.DataFrame, classes: Sequence[str]) -> NDArray[np.int64]:
    """Return the class indices of each row's better and worse action, as `[rows, 2]`."""
    indices = np.stack([codes(frame[name], classes) for name in PAIR], axis=1)
    for row in np.flatnonzero(indices[:, 0] == indices[:, 1])[:1].tolist():
        raise UsageError(f"record {frame.index[row] + 1}: better and worse are the same; remove it")
    return indices


def weights(
    class_weights: str | Mapping[Any, float], labels: NDArray[np.int64], classes: Sequence[str]
) -> NDArray[Any]:
    """Return each class's weight, from "balanced", a dict, or text such as "fraud=5,other=2".

    A class that is not named has the weight 1.
    """
    if class_weights == "balanced":
        return (
            len(labels) / len(classes) / np.maximum(np.bincount(labels, minlength=len(classes)), 1)
        )
    named_weights = (
        (p.rpartition("=")[::2] for p in class_weights.split(","))
        if isinstance(class_weights, str)
        else class_weights.items()
    )
    result, folded_classes = np.ones(len(classes)), [fold(name) for name in classes]
    for name, weight in named_weights:
        number = pd.to_numeric(weight, errors="coerce")
        if fold(name_of(name)) not in folded_classes or not 0 < number < np.inf:
            raise UsageError(
                f"class_weights has {show(name)} at {show(weight)}; give balanced, or weights "
                f"above 0, as in {classes[-1]}=5"
            )
        result[folded_classes.index(fold(name_of(name)))] = number
    return result


def split(inputs: NDArray[Any], groups: NDArray[Any], share: float) -> list[NDArray[np.int64]]:
    """Return the training rows and the validation rows, holding out `share` of each group.

    A hash of the inputs selects the rows, so a later run on the same records holds out the same
    ones.
    """
    hashes = pd.Series([zlib.crc32(row.tobytes()) for row in inputs])
    repeats = hashes.groupby([hashes, groups]).cumcount()
    order = pd.util.hash_array((hashes + 2**32 * repeats).to_numpy()).argsort(kind="stable")
    is_validation = np.zeros(len(groups), bool)
    for group in np.unique(groups):
        rows = order[groups[order] == group]
        is_validation[rows[: max(round(share * len(rows)), len(rows) > 1)]] = True
    return [np.flatnonzero(~is_validation), np.flatnonzero(is_validation)]
