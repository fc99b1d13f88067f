"""Tokenising texts, and grouping them by length so that little work is spent on padding."""

import hashlib
import operator
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import BundleError
from shared_core.api.extras import require

CALL_COST_IN_TOKENS = 24
"""The fixed cost of calling a transformer, as a number of tokens that takes as long."""

MAX_GROUP_TOKENS = 2048
"""Attention's memory grows with rows x length x length, and a larger call is no faster."""


TextInput = str | tuple[str, str]
"""A text, or a pair of texts."""


class Tokenized(NamedTuple):
    """For each text: its token ids, the type of each, and whether it was truncated."""

    ids: list[list[int]]
    types: list[list[int]] | None
    """Which text of its pair each token belongs to. `None` for single texts."""
    truncated: list[bool]


class Tokenizer:
    """A Hugging Face tokenizer that truncates to `max_tokens`, and reports when it did.

    `side` is the part of a long text that is dropped. `prefix` goes before each text, and is kept.
    """

    def __init__(self, path: Path, max_tokens: int, side: str = "right", prefix: str = "") -> None:
        require("text", "tokenizers")
        self.digest = hashlib.sha256(path.read_bytes()).hexdigest()
        self._max_tokens, self._prefix = max_tokens, prefix
        try:
            self._encode = load_encode_function(path, max_tokens, side.replace("middle", "left"))
            self._encode_one_more = load_encode_function(path, max_tokens + 1, "right")
            self._kept_at_start = self._count_start(side)
        except Exception as error:
            raise BundleError(f"{path.name}: not a Hugging Face tokenizer.json: {error}") from None

    def __call__(self, texts: Sequence[TextInput]) -> Tokenized:
        texts = [
            _valid(self._prefix + text)
            if isinstance(text, str)
            else (_valid(self._prefix + text[0]), _valid(text[1]))
            for text in texts
        ]
        encodings, kept = list(map(self._encode, texts)), self._kept_at_start
        ids, truncated = [encoding.ids for encoding in encodings], [False] * len(texts)
        for index, text in enumerate(texts):
            if len(ids[index]) == self._max_tokens:
                from_start = self._encode_one_more(text).ids
                truncated[index] = len(from_start) > self._max_tokens
                ids[index] = from_start[:kept] + ids[index][kept:]
        are_pairs = texts and not isinstance(texts[0], str)
        return Tokenized(ids, [e.type_ids for e in encodings] if are_pairs else None, truncated)

    def _count_start(self, side: str) -> int:
        """Return how many first tokens of a long text replace those that truncation left there."""
        if side != "left" or not self._prefix:
            return self._max_tokens // 2 * (side == "middle")
        texts = self._prefix.rstrip(), self._prefix + "a"
        first, second = (self._encode_one_more(text).ids for text in texts)
        return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def _valid(text: str) -> str:
    """A lone surrogate is valid in Python and in JSON, but not in the Rust tokenizer."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def load_encode_function(path: Path, max_tokens: int, side: str) -> Any:
    """Return a function that encodes a `TextInput`, with no padding, truncating on `side`."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # from version 1.0
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_tokens, direction=side)
        return tokenizer.compile().encode
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens, direction=side)
    return lambda text: tokenizer.encode(*([text] if isinstance(text, str) else text))


def by_length(ids: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Yield indices into `ids`, in groups of similar length.

    A group ends where more padding would cost more than another call, or at `MAX_GROUP_TOKENS`.
    """
    group: list[int] = []
    total = 0
    for i in sorted(range(len(ids)), key=lambda i: len(ids[i])):
        padded = len(group) * len(ids[i])
        if group and (padded - total > CALL_COST_IN_TOKENS or padded >= MAX_GROUP_TOKENS):
            yield group
            group, total = [], 0
        group.append(i)
        total += len(ids[i])
    if group:
        yield group


def pad(ids: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the ids as a zero-padded matrix, and its attention mask."""
    lengths = np.array([len(text_ids) for text_ids in ids])
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    matrix = np.zeros(mask.shape, np.int64)
    matrix[mask] = np.concatenate(ids)
    return matrix, mask.astype(np.int64)
