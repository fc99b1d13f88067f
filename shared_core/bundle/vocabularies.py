"""A text feature's `vectorizer` file: count and TF-IDF vectorisers, as a NumPy archive.

A vocabulary has up to millions of terms, and a model needs only a few sums of their weights (a
linear model's), or a few of the terms (those that trees split on). So each vocabulary comes with a
sparse `[terms, columns]` matrix, and the model is given the product alone.
"""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import Folder
from shared_core.native.arrays import Floats, Ints

FORMAT = 1

Length = Annotated[int, msgspec.Meta(ge=1)]


class Analyzer(msgspec.Struct, frozen=True):
    """How a text becomes terms. The keys mean what they do in scikit-learn's `CountVectorizer`."""

    analyzer: Literal["word", "char", "char_wb"]
    ngram_range: tuple[Length, Length]
    lowercase: bool
    strip_accents: Literal["ascii", "unicode"] | None
    token_pattern: str
    stop_words: tuple[str, ...]


class Weighting(msgspec.Struct, frozen=True):
    """How counts become weights, as in scikit-learn's `TfidfVectorizer`."""

    binary: bool = False
    sublinear_tf: bool = False
    norm: Literal["l1", "l2"] | None = None
    single: bool = False
    """Whether weights are rounded to FP32."""


class Vocabulary(NamedTuple):
    """One vectoriser: its terms, and the matrix that maps their weights to the model's columns."""

    analyzer: Analyzer
    weighting: Weighting
    terms: list[str]
    idf: Floats
    # The `[terms, columns]` matrix, in CSR form:
    starts: Ints
    columns: Ints
    factors: Floats


class _Header(msgspec.Struct):
    format: int
    width: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
    vocabularies: list[tuple[Analyzer, Weighting, list[str]]]


_ARRAYS = {"idf": np.float64, "starts": np.int64, "columns": np.int64, "factors": np.float64}


def write_vocabularies(file: Path, vocabularies: Sequence[Vocabulary], width: int) -> None:
    """Write vocabularies that together give `width` columns.

    The same vocabularies always give the same bytes, and so the same digest.
    """
    header = _Header(FORMAT, width, [(v.analyzer, v.weighting, v.terms) for v in vocabularies])
    arrays = {"header": np.frombuffer(msgspec.json.encode(header), np.uint8)}
    for number, vocabulary in enumerate(vocabularies):
        arrays |= {f"{name}{number}": getattr(vocabulary, name) for name in _ARRAYS}
    np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def read_vocabularies(folder: Folder, file: str) -> tuple[list[Vocabulary], int]:
    """Return the vocabularies in a file, and the number of columns that they give together.

    Raises:
        BundleError: The file is absent, damaged or of another format.
    """
    try:
        with np.load(folder.path(file), allow_pickle=False) as archive:
            header = msgspec.json.decode(archive["header"].tobytes(), type=_Header)
            if header.format != FORMAT:
                raise ValueError(f"its format is {header.format}, and this release reads {FORMAT}")
            vocabularies = [
                Vocabulary(
                    *header_fields,
                    *(archive[f"{name}{number}"].astype(dtype) for name, dtype in _ARRAYS.items()),
                )
                for number, header_fields in enumerate(header.vocabularies)
            ]
        for vocabulary in vocabularies:
            _validate(vocabulary, header.width)
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        EOFError,
        zipfile.BadZipFile,
        re.error,
    ) as error:
        raise BundleError(f"{file} cannot be read ({error}); pack the model again") from None
    return vocabularies, header.width


def _validate(vocabulary: Vocabulary, width: int) -> None:
    """Validate the arrays here, because the kernel that reads them does not check bounds."""
    re.compile(vocabulary.analyzer.token_pattern)
    terms, starts, columns = len(vocabulary.terms), vocabulary.starts, vocabulary.columns
    if not (
        (vocabulary.idf.shape, starts.shape) == ((terms,), (terms + 1,))
        and starts[0] == 0
        and (np.diff(starts) >= 0).all()
        and columns.shape == vocabulary.factors.shape == (starts[-1],)
        and ((columns >= 0) & (columns < width)).all()
    ):
        raise ValueError("its arrays have inconsistent shapes or indexes")
