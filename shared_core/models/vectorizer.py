"""Count and TF-IDF vectorisers, which split and weigh a text exactly as scikit-learn does."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from shared_core.bundle.folder import Folder
from shared_core.bundle.vocabularies import Analyzer, read_vocabularies
from shared_core.models.vectorizer_kernels import NORMS, project
from shared_core.native.arrays import Matrix

_SPACES = re.compile(r"\s\s+")


class TextVectorizer:
    """From texts to the `width` columns that the model takes in their place."""

    def __init__(self, folder: Folder, file: str) -> None:
        self._vocabularies, self.width = read_vocabularies(folder, file)
        self._positions = [
            {term: position for position, term in enumerate(vocabulary.terms)}
            for vocabulary in self._vocabularies
        ]
        self._splitters = {v.analyzer: Splitter(v.analyzer) for v in self._vocabularies}

    def __call__(self, texts: Sequence[str]) -> Matrix:
        out = np.zeros((len(texts), self.width))
        for row, text in enumerate(texts):
            # The folds of a calibrated model have a vocabulary each, and split a text alike.
            terms = {analyzer: split(text) for analyzer, split in self._splitters.items()}
            for vocabulary, positions in zip(self._vocabularies, self._positions, strict=True):
                given, weighting = terms[vocabulary.analyzer], vocabulary.weighting
                found = np.fromiter(map(positions.get, given, repeat(-1)), np.int64, len(given))
                found.sort()
                project(
                    found,
                    weighting.binary,
                    weighting.sublinear_tf,
                    NORMS[weighting.norm],
                    weighting.single,
                    vocabulary.idf,
                    vocabulary.starts,
                    vocabulary.columns,
                    vocabulary.factors,
                    np.empty(len(found)),
                    out[row],
                )
        return out


class Splitter:
    """From a text to its terms, in no particular order."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._analyzer = analyzer
        self._find_words = re.compile(analyzer.token_pattern).findall
        self._stop_words = frozenset(analyzer.stop_words)
        self._shortest, self._longest = analyzer.ngram_range

    def __call__(self, text: str) -> list[str]:
        text = self._normalised(text)
        if self._analyzer.analyzer == "word":
            words = [word for word in self._find_words(text) if word not in self._stop_words]
            return words if self._longest == 1 else list(map(" ".join, self._ngrams(words)))
        if self._analyzer.analyzer == "char":
            return self._ngrams(_SPACES.sub(" ", text))
        return [term for word in text.split() for term in self._of_word(word)]

    def _of_word(self, word: str) -> list[str]:
        """A word that is too short for any n-gram counts once, whole."""
        return self._ngrams(f" {word} ") or [f" {word} "]

    def _normalised(self, text: str) -> str:
        accents = self._analyzer.strip_accents
        text = text.lower() if self._analyzer.lowercase else text
        if accents is None or text.isascii():
            return text
        text = unicodedata.normalize("NFKD", text)
        if accents == "ascii":
            return text.encode("ascii", "ignore").decode()
        return "".join(char for char in text if not unicodedata.combining(char))

    def _ngrams(self, items: Any) -> list[Any]:
        """Slices of a text, or of a list of words."""
        lengths = range(self._shortest, min(self._longest, len(items)) + 1)
        return [items[at : at + n] for n in lengths for at in range(len(items) - n + 1)]
