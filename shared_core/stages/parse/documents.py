"""Callers' JSON, with a limit on how deep it nests."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shared_core.api.errors import InvalidInput, too_large

_ESCAPES = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def is_too_deep(document: bytes, limit: int) -> bool:
    if document.count(b"{") + document.count(b"[") <= limit:
        return False
    marks = np.frombuffer(_ESCAPES.sub(b"", document).translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    brackets = marks[~in_string & (marks != ord('"'))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return bool(np.cumsum(opens.astype(np.int8) * 2 - 1, dtype=np.int32).max(initial=0) > limit)


def load(document: bytes, max_depth: int) -> Any:
    """Parse as leniently as Python does, since its `json.dumps` writes NaN."""
    if is_too_deep(document, max_depth):
        raise too_large(f"JSON nests deeper than {max_depth} levels (max_json_depth)")
    try:
        return json.loads(document.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid JSON in UTF-8: {error}") from None


def reach(record: Any, name: str) -> Iterator[Any]:
    """Each value that a dotted name stands for, wherever its dots are taken as nesting."""
    if not isinstance(record, Mapping):
        return
    if name in record:
        yield record[name]
    for parent in parents(name):
        if parent in record:
            yield from reach(record[parent], name[len(parent) + 1 :])


def parents(name: str) -> list[str]:
    return [name[:at] for at, char in enumerate(name) if char == "."]
