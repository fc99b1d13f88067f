"""Normalises category values, and maps them to numeric codes."""

import enum
import hashlib
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Final

UNLISTED: Final = -1
"""The code of a value that is not listed.

If the model distinguishes unlisted values, a hash of the value is added as a fraction below 0.5.
The cache then distinguishes them too, while rules treat any code below 0 as unlisted.
"""

CATBOOST_STEP: Final = 2.0**-33
"""The factor that scales a 32-bit CatBoost hash to the fraction of an unlisted code."""

UnlistedCode = Callable[[str], float]


def shared_code(text: str) -> float:
    """Return the same code for every unlisted value."""
    return UNLISTED


def distinct_code(text: str) -> float:
    """Return an unlisted code whose fraction is a 52-bit hash of the value."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return UNLISTED + (int.from_bytes(digest) >> 12) * 2.0**-53


def catboost_hash(text: str) -> int:
    """Return the signed 32-bit hash by which CatBoost identifies a category value."""
    from clickhouse_cityhash.cityhash import CityHash64

    return int((CityHash64(text.encode(errors="surrogatepass")) + 2**31) % 2**32 - 2**31)


def catboost_code(text: str) -> float:
    """Return an unlisted code whose fraction holds the value's CatBoost hash."""
    return UNLISTED + (catboost_hash(text) + 2**31) * CATBOOST_STEP


def normal(text: str) -> str:
    """Apply Unicode NFKC: composed accents, plain spaces and no full-width forms."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text)


def trim(text: str) -> str:
    """Strip outer spaces, and the `.0` that pandas adds to integers in a column with NaNs."""
    text = text.strip()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def fold(text: str) -> str:
    """Normalise, trim and case-fold a value, for case-insensitive comparison."""
    return trim(normal(text)).casefold()


class Code(float, enum.Enum):
    """A category value. As a float, it is the value's index in `values`.

    msgspec looks up enum members in C, so the decoder returns a record's categories as numbers.
    """

    def __new__(cls, value: str | int, position: float) -> "Code":
        code = float.__new__(cls, position)
        code._value_ = value
        return code

    @property
    def text(self) -> str:
        return str(self._value_)

    @classmethod
    def _missing_(cls, value: Any) -> "Code":
        """Return the listed value that `value` folds to, or else a temporary unlisted code."""
        text = str(value)
        listed: Code | None = cls._folded.get(fold(text))  # type: ignore[attr-defined]
        if listed is not None:
            return listed
        number = cls._unlisted(text) if text.strip() else math.nan  # type: ignore[attr-defined]
        code = float.__new__(cls, number)
        code._name_ = text
        code._value_ = value
        return code


def vocabulary(
    values: Sequence[str | int], unlisted_code: UnlistedCode = shared_code
) -> type[Code]:
    """Build an enum of `values`. Calling the enum with any string returns a `Code`."""
    # msgspec takes only enums of strings, or of 64-bit integers.
    if not all(isinstance(value, int) and -(2**63) <= value < 2**63 for value in values):
        values = [str(value) for value in values]
    members = [(f"v{position}", (value, position)) for position, value in enumerate(values)]
    codes: Any = Code("Category", members)  # type: ignore[arg-type]
    fold_counts = Counter(fold(code.text) for code in codes)
    codes._folded = {fold(code.text): code for code in codes if fold_counts[fold(code.text)] == 1}
    codes._unlisted = staticmethod(unlisted_code)
    return codes  # type: ignore[no-any-return]
