"""Converters for count and TF-IDF vectorisers.

The bundle tokenises the text and computes the term weights before the graph runs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.feature_extraction import text

from laya_plugins.build.pack.convert import scalers
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.inputs import TextTerms
from laya_plugins.build.pack.graph import Unconvertible
from shared_core.toolkit.models import Analyzer, Weighting


def counts(step: Any, features: Features) -> Features:
    """Convert a `CountVectorizer`, or the counting stage of a `TfidfVectorizer`."""
    name, column = type(step).__name__, features.column(0)
    if any(map(callable, (step.analyzer, step.tokenizer, step.preprocessor, step.strip_accents))):
        raise Unconvertible(f"{name} with a custom function to split or clean the text")
    if step.input != "content" or column is None or len(features) != 1:
        raise Unconvertible(f"{name} over anything but one column of text")
    is_words = step.analyzer == "word"
    analyzer = Analyzer(
        step.analyzer,
        (int(step.ngram_range[0]), int(step.ngram_range[1])),
        bool(step.lowercase),
        step.strip_accents or None,
        step.token_pattern if is_words else "",
        tuple(sorted(step.get_stop_words() or ())) if is_words else (),
    )
    words = step.get_feature_names_out().tolist()
    terms = TextTerms(column, analyzer, Weighting(bool(step.binary)), words, np.ones(len(words)))
    features.inputs.read_as_text(terms)
    output = Features.from_origin(features.inputs, terms, len(words), step.dtype)
    return dataclasses.replace(output, is_sparse=True)


def tf_idf(step: Any, features: Features) -> Features:
    """Convert a `TfidfTransformer`, or the weighting stage of a `TfidfVectorizer`."""
    terms = features.origins[0]
    if not (
        isinstance(terms, TextTerms)
        and len(set(features.origins)) == 1
        and np.array_equal(features.positions, np.arange(len(terms.terms)))
        and terms.weighting == Weighting(terms.weighting.binary)
        and (terms.idf == 1).all()
    ):
        return _dense_tf_idf(step, features)
    is_fp32 = features.is_fp32
    weighting = Weighting(terms.weighting.binary, bool(step.sublinear_tf), step.norm, is_fp32)
    idf = np.asarray(step.idf_, np.float64) if step.use_idf else terms.idf
    terms = dataclasses.replace(terms, weighting=weighting, idf=idf)
    output = Features.from_origin(
        features.inputs, terms, len(idf), np.float32 if is_fp32 else np.float64
    )
    return dataclasses.replace(output, is_sparse=True)


def _dense_tf_idf(step: Any, features: Features) -> Features:
    """Compute TF-IDF in the graph, for counts that do not come directly from a vectoriser."""
    x = features.numbers()
    x = x.equals(0).where(0, x.apply("Log") + 1) if step.sublinear_tf else x
    weights = features.computed(x * step.idf_ if step.use_idf else x, is_sparse=True)
    return scalers.normalizer(step, weights) if step.norm else weights


def presence(features: Features) -> Features | None:
    """Return 1 for each term that occurs in the text, or `None` unless all features are terms."""
    binary = {}
    for origin in dict.fromkeys(features.origins):
        if not isinstance(origin, TextTerms):
            return None
        ones = np.ones(len(origin.terms))
        binary[origin] = TextTerms(
            origin.column, origin.analyzer, Weighting(True), origin.terms, ones
        )
    return dataclasses.replace(features, origins=[binary[origin] for origin in features.origins])  # type: ignore[index]


CONVERTERS: dict[type, Callable[[Any, Features], Features]] = {
    text.CountVectorizer: counts,
    text.TfidfTransformer: tf_idf,
    text.TfidfVectorizer: lambda step, features: tf_idf(step, counts(step, features)),
}
