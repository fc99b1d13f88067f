"""Tokenising texts, and grouping them by length so that little work is spent on padding."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import BundleError
from shared_core.api.extras import require

CALL_COST_IN_TOKENS = 24
"""The fixed cost of calling a transformer, as a number of tokens that takes as long."""

MAX_GROUP_TOKENS = 2048
"""Attention's memory grows with rows x length x length, and a larger call is no faster."""


class Tokenizer:
    """A Hugging Face tokenizer that truncates to `max_tokens`, and reports when it did."""

    def __init__(self, path: Path, max_tokens: int, side: str = "right") -> None:
        require("text", "tokenizers")
        self.digest = hashlib.sha256(path.read_bytes()).hexdigest()
        self._max_tokens = max_tokens
        try:
            self._encode = load_encode_function(path, max_tokens, side)
            self._encode_one_more = load_encode_function(path, max_tokens + 1, side)
        except Exception as error:
            raise BundleError(f"{path.name}: not a Hugging Face tokenizer.json: {error}") from None

    def __call__(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        """Return each text's token ids, and whether it was truncated."""
        # A lone surrogate is valid in Python and in JSON, but not in the Rust tokenizer.
        texts = [t if t.isascii() else t.encode(errors="replace").decode() for t in texts]
        ids, limit = [self._encode(text).ids for text in texts], self._max_tokens
        return ids, [
            len(text_ids) == limit and len(self._encode_one_more(text).ids) > limit
            for text, text_ids in zip(texts, ids, strict=True)
        ]


def load_encode_function(path: Path, max_tokens: int, side: str) -> Any:
    """Return the `encode` of a tokenizer that does not pad, and truncates on the given `side`."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # from version 1.0
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_tokens, direction=side)
        return tokenizer.compile().encode
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens, direction=side)
    return tokenizer.encode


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
