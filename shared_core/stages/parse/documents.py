"""Parses callers' JSON with a limit on nesting depth, and looks up dotted names in it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, too_large

_NON_DELIMITERS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1
_CASE_BIT = ord("{") - ord("[")
MIN_COUNTED_TOGETHER = 16
_BLOCK_BYTES = 256 * 1024


def is_too_deep(document: bytes, limit: int) -> bool:
    """Return whether JSON nests deeper than `limit` levels, without parsing it."""
    if document.count(b"{") + document.count(b"[") <= limit:
        return False
    return any(depths.max(initial=0) > limit for _, depths in _delimiters(document))


def is_any_too_deep(objects: Sequence[bytes], limit: int) -> bool:
    """Do `is_too_deep` for JSON objects. Many flat ones are cleared by one count."""
    if len(objects) > MIN_COUNTED_TOGETHER:
        openers = np.count_nonzero(
            np.frombuffer(b"".join(objects), np.uint8) | _CASE_BIT == ord("{")
        )
        if openers == len(objects) and all(map(bytes.startswith, objects, repeat(b"{"))):
            return False
    return any(map(is_too_deep, objects, repeat(limit)))


def count_items(document: bytes, depth: int) -> int:
    """Return one more than the commas at a depth of nesting, without parsing the JSON."""
    return 1 + sum(
        int(np.count_nonzero((marks == ord(",")) & (depths == depth)))
        for marks, depths in _delimiters(document)
    )


def _delimiters(document: bytes) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64]]]:
    """Yield the punctuation outside strings, and the depth after each mark.

    It works a block at a time, so that it needs little memory.
    """
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    is_in_string, depth = False, 0
    for start in range(0, len(unescaped), _BLOCK_BYTES):
        block = unescaped[start : start + _BLOCK_BYTES].translate(None, _NON_DELIMITERS)
        marks = np.frombuffer(block, np.uint8)
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ is_in_string
        is_in_string ^= block.count(b'"') % 2 == 1
        changes = _DEPTH_CHANGES[marks := marks[~quoted]]
        yield marks, depth + np.cumsum(changes, dtype=np.int64)
        depth += int(changes.sum())


def load(document: bytes, max_depth: int) -> Any:
    """Parse JSON with Python's lenient parser, because Python's `json.dumps` writes NaN.

    Raises:
        InvalidInput: The document is not JSON in UTF-8, or nests deeper than `max_depth`.
    """
    if is_too_deep(document, max_depth):
        raise too_large(f"JSON nests deeper than {max_depth} levels (max_json_depth)")
    try:
        return json.loads(document.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid JSON in UTF-8: {error}") from None


def find_values(record: Any, name: str) -> Iterator[Any]:
    """Yield every value found under a dotted name, whether each dot is literal or means nesting.

    For example, `a.b` finds both `record["a.b"]` and `record["a"]["b"]`.
    """
    if not isinstance(record, Mapping):
        return
    if name in record:
        yield record[name]
    for parent in parents(name):
        if parent in record:
            yield from find_values(record[parent], name[len(parent) + 1 :])


def parents(name: str) -> list[str]:
    """Return the prefixes of a dotted name: `a` and `a.b` for `a.b.c`."""
    return [name[:index] for index, char in enumerate(name) if char == "."]
