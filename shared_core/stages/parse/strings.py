"""The fields whose values are strings: categories, ids and texts."""

import hashlib
import json
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import Annotated, Any

import msgspec
import numpy as np

from shared_core.bundle import features
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.parse import scalars
from shared_core.stages.parse.fields import NAN, Field, PastLimitError
from shared_core.stages.parse.vocabulary import (
    UnlistedCode,
    fold,
    normal,
    shared_code,
    trim,
    vocabulary,
)


class BaseCategoryField(Field):
    """What both kinds of category have: a list of values, and a code for those outside it."""

    numeric = False
    expected = "a string or a number"

    def __init__(
        self,
        feature: features.Category,
        values: Sequence[str | int],
        unlisted: UnlistedCode,
        *place: Any,
    ) -> None:
        self.listed, self.keeps_unlisted = values, unlisted is not shared_code
        self._lists_blank = any(isinstance(value, str) and not value.strip() for value in values)
        self._lists_integers = bool(values) and all(isinstance(value, int) for value in values)
        self._unlisted = (lambda text: unlisted(trim(text))) if self._lists_integers else unlisted
        self._index_values()
        super().__init__(feature, *place)

    def _index_values(self) -> None:
        """Build whatever finds a value's code."""

    def is_missing(self, value: object) -> bool:
        return not (self._lists_blank and isinstance(value, str)) and scalars.is_missing(value)

    def values_in(self, batch: Batch, rows: Rows) -> list[Any]:
        """The listed values, the caller's own where they are not listed, and NaN if missing."""
        codes = batch.values[rows, self.slot].tolist()
        return [
            self.listed[int(code)] if code >= 0 else self._given(batch, row) if code < 0 else NAN
            for row, code in zip(rows.tolist(), codes, strict=True)
        ]

    def _given(self, batch: Batch, row: int) -> str | int:
        cell = batch.cells[row][self.index]
        text = str(getattr(cell, "text", cell))
        if not self._lists_integers:
            return text
        return int(trim(text)) if re.fullmatch(r"-?[0-9]{1,30}", trim(text)) else trim(text)


class CategoryField(BaseCategoryField):
    """A category whose values are few enough to be decoded as an enum."""

    def _index_values(self) -> None:
        self.hint = vocabulary(self.listed, self._unlisted)
        self._codes = {code.text: code for code in self.hint}

    def clean(self, value: object) -> Any:
        name = scalars.to_name(value)
        return self._codes[name] if name in self._codes else self.hint(name)

    def strings(self, cells: Sequence[Any]) -> list[str]:
        absent = "" if self.feature.default is None else str(self.feature.default)
        texts = (
            absent if c is None or c != c else c.text if c >= 0 else c.text.strip() for c in cells
        )
        return list(texts)

    def key(self, text: str) -> str:
        # The space keeps a value that folds to several listed ones apart from each of them.
        code = self.clean(text)
        return code.text if code >= 0 else f" {fold(text)}"

    def example(self, random: np.random.Generator) -> str | int:
        return self.listed[int(random.integers(len(self.listed)))]


class StringField(Field):
    """An id. Its slot says only whether it is there; rules get the string from the cells."""

    direct = False
    numeric = False
    hint: Any = (
        Annotated[str, msgspec.Meta(pattern=r"\S")]
        | Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    )
    expected = "a string or a number"

    def _default_number(self) -> float:
        return 0.0

    def clean(self, value: object) -> str:
        return scalars.to_name(value)

    def numbers(self, cells: Sequence[Any]) -> Any:
        return list(map({None: NAN}.get, cells, repeat(0.0)))

    def strings(self, cells: Sequence[Any]) -> list[str]:
        absent = "" if self.feature.default is None else self.feature.default
        return [trim(str(absent if cell is None else cell)) for cell in cells]

    def key(self, text: str) -> str:
        return trim(text)

    def example(self, random: np.random.Generator) -> str:
        return " ".join(["example"] * random.integers(1, 8))


class OpenCategoryField(BaseCategoryField, StringField):
    """A category read as a string: it has a great many values, is hashed, or lists none."""

    def _index_values(self) -> None:
        self._exact = {str(value): position for position, value in enumerate(self.listed)}
        spellings = Counter(map(fold, self._exact))
        self._folded = {fold(v): at for v, at in self._exact.items() if spellings[fold(v)] == 1}

    def _default_number(self) -> float:
        return self._number(self.feature.default)

    def _number(self, cell: str | int | None) -> float:
        if cell is None:
            return NAN
        text = str(cell)
        if self.feature.size:
            return float(zlib.crc32(fold(text).encode(errors="replace")) % self.feature.size)
        position = self._exact[text] if text in self._exact else self._folded.get(fold(text))
        return self._unlisted(text) if position is None else position

    def numbers(self, cells: Sequence[Any]) -> Any:
        return list(map(self._number, cells))

    def key(self, text: str) -> str:
        is_listed = self.listed and (position := self._number(text)) >= 0
        return str(self.listed[int(position)]) if is_listed else f" {fold(text)}"

    def example(self, random: np.random.Generator) -> Any:
        return (
            self.listed[int(random.integers(len(self.listed)))]
            if self.listed
            else super().example(random)
        )


class Turns(str):
    """The JSON of a list, such as a conversation. A model may read it unlike that same text."""

    __slots__ = ()


class TextField(StringField):
    """If the model reads it, its slots hold 144 bits of its hash, for the cache to key on."""

    def __init__(self, feature: features.Text, limit: int, *place: Any) -> None:
        self.width = 3 if feature.model else 1
        self._limit = limit
        self.hint = Annotated[str, msgspec.Meta(max_length=limit)]
        kinds = "a text, an object or a list" if feature.structured else "a text"
        self.expected = f"{kinds} of at most {limit:,} characters (max_text_chars)"
        super().__init__(feature, *place)

    def is_missing(self, value: object) -> bool:
        return not isinstance(value, str) and scalars.is_missing(value)

    def clean(self, value: object) -> str:
        if self.feature.structured and isinstance(value, dict | list):
            text = json.dumps(value, ensure_ascii=False)
            text = Turns(text) if isinstance(value, list) else text
        elif isinstance(value, str):
            text = scalars.to_name(value)
        else:
            raise TypeError
        if len(text) > self._limit:
            raise PastLimitError
        return text

    def strings(self, cells: Sequence[Any]) -> list[str]:
        absent = self.feature.default or ""
        return [absent if cell is None else cell for cell in cells]

    def key(self, text: str) -> str:
        return normal(text)

    def numbers(self, cells: Sequence[Any]) -> Any:
        if not self.in_model:
            return super().numbers(cells)
        texts = (  # no text holds that byte
            text.encode(errors="surrogatepass") + b"\xff" * (type(text) is Turns)
            for text in self.strings(cells)
        )
        hashes = b"".join([hashlib.blake2b(text, digest_size=24).digest() for text in texts])
        numbers = (np.frombuffer(hashes, "<u8") >> np.uint64(16)).reshape(-1, 3).T
        if self.feature.default is None and None in cells:
            return numbers + np.array(super().numbers(cells))  # NaN where it is missing
        return numbers
