"""Sorting more rows than fit in memory."""

import contextlib
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import TypeVar

from laya_plugins.errors import UsageError

Item = TypeVar("Item")


def sort_on_disk(items: Iterable[tuple[float, Item]]) -> Iterator[Item]:
    """Yield the items in order of their numbers, with NaN first. Ties keep their order."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:  # a temporary file
            database.execute("CREATE TABLE items (number REAL, item BLOB)")
            pickled = ((float(number), pickle.dumps(item)) for number, item in items)
            database.executemany("INSERT INTO items VALUES (?, ?)", pickled)
            for (item,) in database.execute("SELECT item FROM items ORDER BY number, rowid"):
                yield pickle.loads(item)
    except sqlite3.OperationalError as error:
        raise UsageError(f"the rows could not be sorted: {error}; make room in TMPDIR") from None
