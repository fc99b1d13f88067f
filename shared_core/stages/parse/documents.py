"""Parses callers' JSON with a limit on nesting depth, and looks up dotted names in it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shared_core.api.errors import InvalidInput, too_large

_ESCAPES = re.compile(rb"\\.", re.DOTALL)
_NON_DELIMITERS = bytes(set(range(256)) - set(b'"[]{}'))


def is_too_deep(document: bytes, limit: int) -> bool:
    """Return whether JSON nests deeper than `limit` levels, without parsing it."""
    if document.count(b"{") + document.count(b"[") <= limit:
        return False
    delimiters = np.frombuffer(
        _ESCAPES.sub(b"", document).translate(None, _NON_DELIMITERS), np.uint8
    )
    in_string = np.logical_xor.accumulate(delimiters == ord('"'))
    brackets = delimiters[~in_string & (delimiters != ord('"'))]
    is_opening = (brackets == ord("[")) | (brackets == ord("{"))
    return bool(
        np.cumsum(is_opening.astype(np.int8) * 2 - 1, dtype=np.int32).max(initial=0) > limit
    )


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
