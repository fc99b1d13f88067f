"""The format of a trace file: hash-chained JSON Lines.

Each line ends with a hash that covers its own content and the previous line's hash. The first line
is a `Header` and, once the file is closed, the last is a `Seal`. `docs/audit.md` describes the
format.
"""

import hashlib
import hmac
from collections.abc import Callable
from typing import Final

import msgspec

FORMAT: Final = 1
PATTERN: Final = "trace-*.jsonl*"

_HASH_PREFIX, _HASH_SUFFIX = b',"hash":"', b'"}\n'
_TAIL_BYTES = len(_HASH_PREFIX) + 64 + len(_HASH_SUFFIX)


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


class Seal(msgspec.Struct, tag_field="type", tag="seal"):
    """The last line of a file that was closed properly."""

    continues: bool
    """Whether the writer went on to another file."""


def hasher(key: str | None, purpose: bytes = b"chain") -> Callable[[bytes], bytes]:
    """Return a function that hashes bytes to hex digits.

    Without a key it is SHA-256. With a key it is an HMAC, whose own key is derived from `key` and
    `purpose`, so that hashes made for different purposes are unrelated.
    """
    initial_hmac = (
        hmac.new(hmac.digest(key.encode(), purpose, "sha256"), None, "sha256") if key else None
    )

    def digest(data: bytes) -> bytes:
        state = initial_hmac.copy() if initial_hmac else hashlib.sha256()
        state.update(data)
        return state.hexdigest().encode()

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
    tail = line[-_TAIL_BYTES:]
    has_hash = tail.startswith(_HASH_PREFIX) and tail.endswith(_HASH_SUFFIX)
    return (
        (line[:-_TAIL_BYTES] + b"}", tail[len(_HASH_PREFIX) : -len(_HASH_SUFFIX)])
        if has_hash
        else (line, b"")
    )
