"""Loading the start of a file into memory, for tools that have no schema yet."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.errors import UsageError
from laya_plugins.io.options import ReadOptions
from laya_plugins.io.reader import read_rows

MAX_SAMPLE_ROWS = 50_000


def read_sample(path: Path, options: ReadOptions, max_rows: int = MAX_SAMPLE_ROWS) -> Any:
    """Return up to `max_rows` records, or rows of a .npy array. A bad row raises `UsageError`."""
    if path.suffix == ".npy":
        try:
            return np.load(path, mmap_mode="r")[:max_rows]
        except (ValueError, EOFError, IndexError) as error:
            raise UsageError(f"{path} is not an array of numbers: {error}") from None
    records = []
    for row in itertools.islice(read_rows(path, options), max_rows):
        if not isinstance(row.record, dict):
            raise UsageError(f"{path}: line {row.line}: {row.problem or 'expected an object'}")
        records.append(row.record)
    return records
