"""A category's values, and the numbers that stand for them."""

import enum
import hashlib
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Final

UNLISTED: Final = -1
"""The code of a value that is not listed.

Where the model tells such values apart, a fraction below a half is added, which is a hash of the
value. The cache then keeps them apart too, while rules see anything below 0 as unlisted.
"""

CATBOOST_STEP: Final = 2.0**-33
"""A CatBoost hash has 32 bits, and each step of it adds this much to the fraction."""

UnlistedCode = Callable[[str], float]


def shared_code(text: str) -> float:
    return UNLISTED


def distinct_code(text: str) -> float:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return UNLISTED + (int.from_bytes(digest) >> 12) * 2.0**-53


def catboost_hash(text: str) -> int:
    """The signed 32-bit number that CatBoost knows a category's value by."""
    from clickhouse_cityhash.cityhash import CityHash64

    return int((CityHash64(text.encode(errors="surrogatepass")) + 2**31) % 2**32 - 2**31)


def catboost_code(text: str) -> float:
    return UNLISTED + (catboost_hash(text) + 2**31) * CATBOOST_STEP


def normal(text: str) -> str:
    """One spelling for what looks the same: composed accents, plain spaces, no full-width forms."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text)


def trim(text: str) -> str:
    """Without outer spaces, or the `.0` that pandas gives whole numbers in a column with gaps."""
    text = text.strip()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def fold(text: str) -> str:
    return trim(normal(text)).casefold()


class Code(float, enum.Enum):
    """A category's value, which as a float is its position in `values`.

    msgspec looks an enum's members up in C, so a record's categories leave the decoder as numbers.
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
        """The listed value that this one folds to, or else a code that is not kept."""
        text = str(value)
        listed: Code | None = cls._folded.get(fold(text))  # type: ignore[attr-defined]
        if listed is not None:
            return listed
        number = cls._unlisted(text) if text.strip() else math.nan  # type: ignore[attr-defined]
        code = float.__new__(cls, number)
        code._name_ = text
        code._value_ = value
        return code


def vocabulary(values: Sequence[str | int], unlisted: UnlistedCode = shared_code) -> type[Code]:
    """An enum of `values`. Calling it with any string gives a `Code`."""
    if not all(isinstance(value, int) for value in values):
        values = [str(value) for value in values]  # msgspec takes enums of one type only
    members = [(f"v{position}", (value, position)) for position, value in enumerate(values)]
    codes: Any = Code("Category", members)  # type: ignore[arg-type]
    spellings = Counter(fold(code.text) for code in codes)
    codes._folded = {fold(code.text): code for code in codes if spellings[fold(code.text)] == 1}
    codes._unlisted = staticmethod(unlisted)
    return codes  # type: ignore[no-any-return]
