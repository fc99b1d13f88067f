"""The format of a trace file: hash-chained JSON Lines.

Each line ends with a hash that covers its own content and the previous line's hash. The first line
is a `Header` and, once the file is closed, the last is a `Seal`. `docs/audit.md` describes the
format.
"""

import hashlib
import hmac
from binascii import hexlify
from collections.abc import Callable
from functools import lru_cache
from typing import Final, Literal

import msgspec

FORMAT: Final = 1
PATTERN: Final = "trace-*.jsonl*"

_HASH_PREFIX, _HASH_SUFFIX = b',"hash":"', b'"}\n'
TAIL_BYTES = len(_HASH_PREFIX) + 64 + len(_HASH_SUFFIX)


class Header(msgspec.Struct, tag_field="type", tag="header"):
    """The first line of a trace file."""

    format: int
    writer: str
    sequence: int
    """The position of this file among its writer's files, counted from 0."""
    previous: str
    """The last hash of the writer's previous file."""
    keyed: bool


class Dropped(msgspec.Struct, tag_field="type", tag="dropped"):
    """A line that records how many decisions were left out of the trace."""

    decisions: int


class ListChange(msgspec.Struct, omit_defaults=True, tag_field="type", tag="list"):
    """A line that records when a change to a live list took effect in one process."""

    time: str
    model: str
    list: str
    entry: str | None
    """Redacted, if the list is tested against a sensitive feature."""
    change: Literal["added", "removed", "expired"]
    reason: str = ""
    expires: str | None = None


class Seal(msgspec.Struct, tag_field="type", tag="seal"):
    """The last line of a file that was closed properly."""

    continues: bool
    """Whether the writer went on to another file."""


@lru_cache(16)
def hasher(key: str | None, purpose: bytes = b"chain") -> Callable[[bytes], bytes]:
    """Return a function that hashes bytes to hex digits.

    Without a key it is SHA-256. With a key it is an HMAC, whose own key is derived from `key` and
    `purpose`, so that hashes made for different purposes are unrelated.
    """
    if not key:
        return lambda data: hexlify(hashlib.sha256(data).digest())
    # This is RFC 2104 with its two initial states kept. The `hmac` module takes twice as long.
    block = hmac.digest(key.encode(), purpose, "sha256").ljust(64, b"\0")
    new_inner, new_outer = (
        hashlib.sha256(bytes(b ^ pad for b in block)).copy for pad in b"\x36\x5c"
    )

    def digest(data: bytes) -> bytes:
        inner, outer = new_inner(), new_outer()
        inner.update(data)
        outer.update(inner.digest())
        return hexlify(outer.digest())

    return digest


def chain_lines(
    documents: list[bytes], last_hash: bytes, digest: Callable[[bytes], bytes]
) -> bytes:
    """Turn JSON objects into hash-chained lines, continuing the chain from `last_hash`."""
    parts: list[bytes] = []
    for document in documents:
        last_hash = digest(last_hash + document)
        parts += (document[:-1], _HASH_PREFIX, last_hash, _HASH_SUFFIX)
    return b"".join(parts)


def split(line: bytes) -> tuple[bytes, bytes]:
    """Split a complete line into its JSON object and its hash. The hash is empty if it has none."""
    tail = line[-TAIL_BYTES:]
    has_hash = tail.startswith(_HASH_PREFIX) and tail.endswith(_HASH_SUFFIX)
    return (
        (line[:-TAIL_BYTES] + b"}", tail[len(_HASH_PREFIX) : -len(_HASH_SUFFIX)])
        if has_hash
        else (line, b"")
    )
