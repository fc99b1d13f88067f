"""Count and TF-IDF vectorisers, which split and weight a text exactly as scikit-learn does."""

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
    """Converts texts to the `width` numeric columns that the model takes."""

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
            # Each fold of a calibrated model has its own vocabulary, but they share an analyzer.
            terms = {analyzer: split(text) for analyzer, split in self._splitters.items()}
            for vocabulary, positions in zip(self._vocabularies, self._positions, strict=True):
                text_terms, weighting = terms[vocabulary.analyzer], vocabulary.weighting
                term_ids = np.fromiter(
                    map(positions.get, text_terms, repeat(-1)), np.int64, len(text_terms)
                )
                term_ids.sort()
                project(
                    term_ids,
                    weighting.binary,
                    weighting.sublinear_tf,
                    NORMS[weighting.norm],
                    weighting.single,
                    vocabulary.idf,
                    vocabulary.starts,
                    vocabulary.columns,
                    vocabulary.factors,
                    np.empty(len(term_ids)),
                    out[row],
                )
        return out


class Splitter:
    """Splits a text into its terms, in no particular order."""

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
        return [term for word in text.split() for term in self._word_ngrams(word)]

    def _word_ngrams(self, word: str) -> list[str]:
        """Return a word's character n-grams, or the whole word if it is too short for any."""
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
        """Return the n-grams of a text or of a list of words."""
        lengths = range(self._shortest, min(self._longest, len(items)) + 1)
        return [items[i : i + n] for n in lengths for i in range(len(items) - n + 1)]
