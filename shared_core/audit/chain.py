"""The form of a trace file, whose lines each end with a hash of themselves and of the last hash.

The first line is a `Header` and, once the file is closed, the last is a `Seal`. `docs/audit.md`
describes the format.
"""

import hashlib
import hmac
from collections.abc import Callable
from typing import Final

import msgspec

FORMAT: Final = 1
PATTERN: Final = "trace-*.jsonl*"

_BEFORE, _AFTER = b',"hash":"', b'"}\n'
_TAIL = len(_BEFORE) + 64 + len(_AFTER)


class Header(msgspec.Struct, tag_field="type", tag="header"):
    format: int
    writer: str
    sequence: int
    """Among its writer's files, from 0."""
    previous: str
    """The last hash of the file before."""
    keyed: bool


class Dropped(msgspec.Struct, tag_field="type", tag="dropped"):
    decisions: int


class Seal(msgspec.Struct, tag_field="type", tag="seal"):
    continues: bool
    """Whether its writer went on to another file."""


def hasher(key: str | None, purpose: bytes = b"chain") -> Callable[[bytes], bytes]:
    """SHA-256 as hex digits: with a key, an HMAC under one derived for this purpose alone."""
    start = hmac.new(hmac.digest(key.encode(), purpose, "sha256"), None, "sha256") if key else None

    def digest(data: bytes) -> bytes:
        state = start.copy() if start else hashlib.sha256()
        state.update(data)
        return state.hexdigest().encode()

    return digest


def linked(documents: list[bytes], last: bytes, digest: Callable[[bytes], bytes]) -> bytes:
    """JSON objects as lines that follow the hash `last`."""
    parts: list[bytes] = []
    for document in documents:
        last = digest(last + document)
        parts += (document[:-1], _BEFORE, last, _AFTER)
    return b"".join(parts)


def split(line: bytes) -> tuple[bytes, bytes]:
    """The object that a whole line was made from, and its hash. That is empty if it has none."""
    tail = line[-_TAIL:]
    is_linked = tail.startswith(_BEFORE) and tail.endswith(_AFTER)
    return (line[:-_TAIL] + b"}", tail[len(_BEFORE) : -len(_AFTER)]) if is_linked else (line, b"")
