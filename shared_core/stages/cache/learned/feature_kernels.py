"""Hashing a record into the student's features, and into a sketch for finding its neighbours.

A *feature* is a 32-bit hash of a word, a pair of words, a few characters or a range of a number.
Its low bits are `HEAVY`, `NEGATIVE` and `MARKER`. Snapshots and bundles store features, so any
change to this file needs a new `storage.FORMAT`.
"""

import math
from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.native.arrays import Bits, Ints, Matrix, Records, Rows
from shared_core.native.jit import ONE, inline, kernel, mix

HEAVY: Final = 1  # its value is 2, not 1
NEGATIVE: Final = 2  # a random sign, so that features which share a weight cancel on average
MARKER: Final = 4  # a negation, a number or one of a pair of opposites
FLAG_BITS: Final = 3

MAX_FEATURES: Final = 4096
"""A record with more is left to the model. That takes about 1,500 words."""
MAX_FIXED_FEATURES: Final = 66
"""A record has at most this many, and 5 more for each character and 8 for each number."""
CHARACTERS: Final = 400
"""How many of a text's first characters give n-grams. The rest gives only words."""
FIRST_WIDE: Final = 0x2E80
"""From here on, as in Chinese, a character is a word, and counts as two in an n-gram."""
MANTISSA_BITS: Final = (-2, 0, 1, 2, 3, 5, 7, 9)
"""A number gives a feature for the range that it is in at each of these precisions."""
CATEGORY_COPIES: Final = 4
SKETCH_WORDS: Final = 8
_LANES: Final = np.uint64(0x0001_0001_0001_0001)

SEPARATOR: Final = 0x1F
"""Ends each part of a record's string. Normalising a text removes this character."""

RECORD = np.dtype(
    [
        ("start", np.int64),  # of its features
        ("count", np.int64),  # of its features; 0 if it has too many
        ("scale", np.float64),  # makes the norm of its features 1
        ("group", np.uint64),  # a hash of its exact features
        ("polarity", np.uint64),  # a hash of its negations and numbers
        ("antonym_bits", np.uint64),
        ("length", np.int64),  # of its texts, in characters
        ("sketch", np.uint64, (SKETCH_WORDS,)),  # a SimHash of its features
    ]
)
RecordArray = Annotated[Records, RECORD, 1]
Hashes = Annotated[NDArray[np.uint32], np.uint32, 1]


@inline
def value_of(feature: np.uint32) -> np.float32:
    return np.float32((1 + (feature & HEAVY)) * (1 - (feature & NEGATIVE)))


@inline
def _then(state: np.uint64, value: Any) -> np.uint64:
    """Extend a running hash, as FNV does."""
    return (state ^ np.uint64(value)) * np.uint64(0x100000001B3)


@inline
def _add(record: Any, features: Hashes, recent: Hashes, key: np.uint64, flags: int) -> None:
    """Append a feature, unless `recent` shows that the record has it. Groups share no features."""
    hashed = mix(key + record.group) >> np.uint64(32)
    feature = np.uint32(hashed & ~np.uint64(HEAVY | MARKER) | np.uint64(flags))
    slot = np.int64(feature >> FLAG_BITS) & (len(recent) - 1)
    if recent[slot] != feature:
        recent[slot] = feature
        if record.count < MAX_FEATURES:
            features[record.start + record.count] = feature
        record.count += 1


@inline
def _is_letter(code: int) -> bool:
    return 97 <= code <= 122 or 48 <= code <= 57 or 128 <= code < FIRST_WIDE


@inline
def _add_markers(record: Any, features: Hashes, recent: Hashes, words: Hashes) -> None:
    word = record.polarity = np.uint64(0)
    for code in words:
        record.polarity, word = _then(record.polarity, code), _then(word, code)
        if code == 32:
            _add(record, features, recent, word, HEAVY | MARKER)
            word = np.uint64(0)
    for bit in range(64 if record.antonym_bits else 0):
        if record.antonym_bits >> np.uint64(bit) & ONE:
            _add(record, features, recent, np.uint64(bit), HEAVY | MARKER)


@inline
def _add_text(record: Any, features: Hashes, recent: Hashes, text: Hashes, salt: np.uint64) -> None:
    """Add words, pairs of words, and runs of 3 to 5 characters. `text` has a space at each end."""
    word = previous = salt
    for index in range(1, len(text) - 1):
        code = text[index]
        if code != 32:
            word = _then(word, code)
            if not (_is_letter(code) and _is_letter(text[index + 1])):
                _add(record, features, recent, word, HEAVY)
                _add(record, features, recent, mix(previous) + word, HEAVY)
                word, previous = salt, word
    _add(record, features, recent, mix(previous) + salt, HEAVY)
    for first in range(min(len(text), CHARACTERS)):
        gram, size = salt + ONE, 0
        for code in text[first : first + 5]:
            gram, size = _then(gram, code), size + 1 + (code >= FIRST_WIDE)
            if 3 <= size <= 5 + (code >= FIRST_WIDE):
                _add(record, features, recent, gram, 0)


@inline
def _bits(number: float) -> np.uint64:
    return np.uint64(1) if math.isnan(number) else np.float64(number + 0.0).view(np.uint64)


@inline
def _sketch(record: Any, features: Hashes, scratch: Bits) -> None:
    """Set `scale` and `sketch`. The share of bits in which two sketches differ is angle / pi.

    Each bit is a weighted vote among the features' random bits. A word of `scratch`, `[17,
    SKETCH_WORDS]`, counts the votes for four bits, and its last row holds a feature's bits.
    """
    scratch[:], bits, squares, total = 0, scratch[16], 0, 0
    for feature in features[record.start : record.start + record.count]:
        heavy = np.uint64(feature & HEAVY)
        squares, total = squares + 1 + 3 * (feature & HEAVY), total + 1 + (feature & HEAVY)
        for word in range(SKETCH_WORDS):
            bits[word] = mix(np.uint64(feature) * np.uint64(SKETCH_WORDS) + np.uint64(word))
        for shift in range(16):
            votes = scratch[shift]
            for word in range(SKETCH_WORDS):
                votes[word] += (bits[word] >> np.uint64(shift) & _LANES) << heavy
    record.scale = 1 / math.sqrt(max(squares, 1))
    for word in range(SKETCH_WORDS):
        # Adding this carries into the top bit of each count that is a majority.
        majorities, offset = np.uint64(0), _LANES * np.uint64(0x7FFF - total // 2)
        for shift in range(16):
            majorities |= ((scratch[shift, word] + offset) >> np.uint64(15) & _LANES) << np.uint64(
                shift
            )
        record.sketch[word] = majorities


@kernel
def extract(
    number_slots: Ints,
    category_slots: Ints,
    exact_slots: Ints,
    text_count: int,
    codes: Hashes,
    values: Matrix,
    rows: Rows,
    recent: Hashes,
    votes: Bits,
    records: RecordArray,
    features: Hashes,
) -> int:
    """Fill `records`, which already have `antonym_bits`, and `features`. Returns how many of those.

    `codes` has, for each of `rows`, the code points of its exact strings, of its markers and of
    each of its texts, each followed by `SEPARATOR`. `recent` and `votes` are scratch arrays.
    """
    position = total = 0
    for index, record in enumerate(records):
        record.start, record.count, record.group, recent[:] = total, 0, 0, 0
        row_values = values[rows[index]]
        for slot in exact_slots:
            record.group = mix(record.group + _bits(row_values[slot]) + ONE)
        for part in range(2 + text_count):
            start = position
            while codes[position] != SEPARATOR:
                position += 1
            string, position = codes[start:position], position + 1
            if part == 0:
                for code in string:
                    record.group = _then(record.group, code)
            elif part == 1:
                _add_markers(record, features, recent, string)
            else:
                _add_text(record, features, recent, string, mix(np.uint64(part)))
        for column, slot in enumerate(number_slots):
            for level, kept in enumerate(MANTISSA_BITS):
                key = mix(_bits(row_values[slot]) >> np.uint64(52 - kept))
                _add(record, features, recent, key + np.uint64(16 * column + level), 0)
        for column, slot in enumerate(category_slots):
            for copy in range(CATEGORY_COPIES):
                key = mix(_bits(row_values[slot]) + ONE)
                _add(record, features, recent, key + np.uint64(16 * column + copy), HEAVY)
        for copy in range(2):  # these are in every record, and so learn the intercept
            _add(record, features, recent, np.uint64(64 + copy), HEAVY)
        record.count *= record.count <= MAX_FEATURES
        total += record.count
        _sketch(record, features, votes)
    return total
