"""Texts as token ids, in groups of similar length so that little work goes on padding."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import BundleError
from shared_core.api.extras import require

TOKENS_WORTH_A_CALL = 24
"""A call of a transformer costs about as much as this many tokens."""

MAX_GROUP_TOKENS = 2048
"""Attention's memory grows with rows x length x length, and a larger call is no faster."""


class Tokenizer:
    def __init__(self, path: Path, max_tokens: int, side: str = "right") -> None:
        require("text", "tokenizers")
        self.digest = hashlib.sha256(path.read_bytes()).hexdigest()
        self._max_tokens = max_tokens
        try:
            self._encode = load(path, max_tokens, side)
            self._encode_one_more = load(path, max_tokens + 1, side)
        except Exception as error:
            raise BundleError(
                f"{path.name}: not a tokenizer.json of Hugging Face's: {error}"
            ) from None

    def __call__(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        """Each text's ids, and whether it was truncated."""
        # A lone surrogate is valid in Python and in JSON, but not in Rust.
        texts = [t if t.isascii() else t.encode(errors="replace").decode() for t in texts]
        ids, limit = [self._encode(text).ids for text in texts], self._max_tokens
        return ids, [
            len(own) == limit and len(self._encode_one_more(text).ids) > limit
            for text, own in zip(texts, ids, strict=True)
        ]


def load(path: Path, max_tokens: int, side: str) -> Any:
    """The `encode` of a tokenizer that does not pad, and cuts a long text on that `side`."""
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
    """Positions in `ids`, in groups. One ends where more padding would cost more than a call."""
    group: list[int] = []
    total = 0
    for at in sorted(range(len(ids)), key=lambda at: len(ids[at])):
        padded = len(group) * len(ids[at])
        if group and (padded - total > TOKENS_WORTH_A_CALL or padded >= MAX_GROUP_TOKENS):
            yield group
            group, total = [], 0
        group.append(at)
        total += len(ids[at])
    if group:
        yield group


def pad(ids: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The ids as a matrix, and its attention mask."""
    lengths = np.array([len(own) for own in ids])
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    matrix = np.zeros(mask.shape, np.int64)
    matrix[mask] = np.concatenate(ids)
    return matrix, mask.astype(np.int64)
