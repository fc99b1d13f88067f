"""What is to be learned, from the columns that say so: labels, or pairs of actions."""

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
from laya_plugins.io.options import renamer
from shared_core.api.errors import show, suggest
from shared_core.toolkit.records import fold, scalars

log = logging.getLogger("laya_plugins")

PAIR = ("better", "worse")
FEWEST_ROWS = 50
FEWEST_A_CLASS = 5
MOST_NUMBERED_CLASSES = 20


def with_columns(frame: pd.DataFrame, names: Sequence[str], what: str) -> pd.DataFrame:
    """The rows that have them."""
    if not set(names) <= set(frame):
        frame = frame.rename(columns=renamer(dict.fromkeys(names, "")))
    for name in names:
        if name not in frame:
            raise UsageError(f"{what}: there is no column {name!r}; {suggest(name, frame.columns)}")
    is_known = ~frame[list(names)].map(scalars.is_missing).any(axis=1)
    if not is_known.all():
        log.warning(
            "%s: %d rows have no %s, and are left out", what, (~is_known).sum(), " or ".join(names)
        )
    if is_known.sum() < FEWEST_ROWS:
        raise UsageError(
            f"{what}: {is_known.sum()} rows are too few; give {FEWEST_ROWS} at the very least"
        )
    return frame[is_known]


def head_for(labels: pd.Series) -> Head:
    numbers = pd.to_numeric(labels, errors="coerce")
    is_measure = numbers.notna().mean() > 0.9 and numbers.nunique() > MOST_NUMBERED_CLASSES
    return "score" if is_measure else "classes"


def name_of(cell: Any) -> str:
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    try:
        return scalars.to_name(cell).strip()
    except (TypeError, ValueError):
        raise UsageError(
            f"{show(cell)} is not the name of a class; give a string or a number"
        ) from None


def classes_in(cells: pd.Series, fewest: int = FEWEST_A_CLASS) -> list[str]:
    """Spellings that differ only in case or spaces are one class, under the commonest."""
    spellings, counts = Counter(map(name_of, cells)), Counter[str]()
    usual = {fold(name): name for name, _ in reversed(spellings.most_common())}
    for name, count in spellings.items():
        counts[usual[fold(name)]] += count
    if len(counts) < 2:
        raise UsageError(
            f"every label is {show(next(iter(counts)))}; give records of two classes or more"
        )
    if rare := [name for name, count in counts.items() if count < fewest]:
        raise UsageError(
            f"{len(rare):,} class(es), such as {show(rare[0])}, have too few rows; give "
            f"{fewest} of each, or merge or drop them. For a quantity, choose the head `score`"
        )
    return sorted(counts)


def codes(cells: pd.Series, classes: Sequence[str]) -> NDArray[np.int64]:
    known = {fold(name): at for at, name in enumerate(classes)}
    found = np.array([known.get(fold(name_of(cell)), -1) for cell in cells])
    for row in np.flatnonzero(found < 0)[:1].tolist():
        name = name_of(cells.iloc[row])
        raise UsageError(
            f"record {cells.index[row] + 1}: {cells.name} is {show(name)}, which is not one of the "
            f"model's classes; {suggest(name, classes)}"
        )
    return found


def numbers(cells: pd.Series) -> NDArray[np.float64]:
    found = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, copy=True)
    for row in np.flatnonzero(~(np.abs(found) < 1e18))[:1].tolist():
        cell = show(cells.iloc[row])
        raise UsageError(
            f"record {cells.index[row] + 1}: {cells.name} is {cell}; expected a number"
        )
    if not found.std():
        raise UsageError(f"every label is {found[0]:g}; there is nothing to learn")
    return found  # type: ignore[no-any-return]


def pairs(frame: pd.DataFrame, classes: Sequence[str]) -> NDArray[np.int64]:
    found = np.stack([codes(frame[name], classes) for name in PAIR], axis=1)
    for row in np.flatnonzero(found[:, 0] == found[:, 1])[:1].tolist():
        raise UsageError(f"record {frame.index[row] + 1}: better and worse are the same; remove it")
    return found


def weights(
    given: str | Mapping[Any, float], labels: NDArray[np.int64], classes: Sequence[str]
) -> NDArray[Any]:
    """From "balanced", a dict, or text such as "fraud=5,other=2". The rest weigh 1."""
    if given == "balanced":
        return (
            len(labels) / len(classes) / np.maximum(np.bincount(labels, minlength=len(classes)), 1)
        )
    each = (
        (p.rpartition("=")[::2] for p in given.split(","))
        if isinstance(given, str)
        else given.items()
    )
    found, known = np.ones(len(classes)), [fold(name) for name in classes]
    for name, weight in each:
        number = pd.to_numeric(weight, errors="coerce")
        if fold(name_of(name)) not in known or not 0 < number < np.inf:
            raise UsageError(
                f"class_weights has {show(name)} at {show(weight)}; give balanced, or weights "
                f"above 0, as in {classes[-1]}=5"
            )
        found[known.index(fold(name_of(name)))] = number
    return found


def split(inputs: NDArray[Any], groups: NDArray[Any], share: float) -> list[NDArray[np.int64]]:
    """Training rows, and validation rows: that share of each group.

    They are chosen by a hash, so that a later run on the same records holds out the same ones.
    """
    hashes = pd.Series([zlib.crc32(row.tobytes()) for row in inputs])
    repeats = hashes.groupby([hashes, groups]).cumcount()
    order = pd.util.hash_array((hashes + 2**32 * repeats).to_numpy()).argsort(kind="stable")
    is_held = np.zeros(len(groups), bool)
    for group in np.unique(groups):
        rows = order[groups[order] == group]
        is_held[rows[: max(round(share * len(rows)), len(rows) > 1)]] = True
    return [np.flatnonzero(~is_held), np.flatnonzero(is_held)]
