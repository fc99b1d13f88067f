"""Count and TF-IDF vectorisers. The bundle splits and weighs the text, ahead of the graph."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.feature_extraction import text

from laya_plugins.build.pack.convert import scalers
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.inputs import Terms
from laya_plugins.build.pack.graph import Unconvertible
from shared_core.toolkit.models import Analyzer, Weighting


def counts(step: Any, features: Features) -> Features:
    name, column = type(step).__name__, features.column(0)
    if any(map(callable, (step.analyzer, step.tokenizer, step.preprocessor, step.strip_accents))):
        raise Unconvertible(f"{name} with a function of your own to split or clean the text")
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
    terms = Terms(column, analyzer, Weighting(bool(step.binary)), words, np.ones(len(words)))
    features.inputs.read_as_text(terms)
    made = Features.whole(features.inputs, terms, len(words), step.dtype)
    return dataclasses.replace(made, is_sparse=True)


def tf_idf(step: Any, features: Features) -> Features:
    terms = features.origins[0]
    if not (
        isinstance(terms, Terms)
        and len(set(features.origins)) == 1
        and np.array_equal(features.positions, np.arange(len(terms.terms)))
        and terms.weighting == Weighting(terms.weighting.binary)
        and (terms.idf == 1).all()
    ):
        return _dense_tf_idf(step, features)
    single = features.is_single
    weighting = Weighting(terms.weighting.binary, bool(step.sublinear_tf), step.norm, single)
    idf = np.asarray(step.idf_, np.float64) if step.use_idf else terms.idf
    terms = dataclasses.replace(terms, weighting=weighting, idf=idf)
    made = Features.whole(features.inputs, terms, len(idf), np.float32 if single else np.float64)
    return dataclasses.replace(made, is_sparse=True)


def _dense_tf_idf(step: Any, features: Features) -> Features:
    """For counts that do not come straight from a vectoriser."""
    x = features.numbers()
    x = x.equals(0).where(0, x.apply("Log") + 1) if step.sublinear_tf else x
    weights = features.computed(x * step.idf_ if step.use_idf else x, is_sparse=True)
    return scalers.normalizer(step, weights) if step.norm else weights


def presence(features: Features) -> Features | None:
    """1 for each term that a text has, if the features are all terms."""
    binary = {}
    for origin in dict.fromkeys(features.origins):
        if not isinstance(origin, Terms):
            return None
        ones = np.ones(len(origin.terms))
        binary[origin] = Terms(origin.column, origin.analyzer, Weighting(True), origin.terms, ones)
    return dataclasses.replace(features, origins=[binary[origin] for origin in features.origins])  # type: ignore[index]


CONVERTERS: dict[type, Callable[[Any, Features], Features]] = {
    text.CountVectorizer: counts,
    text.TfidfTransformer: tf_idf,
    text.TfidfVectorizer: lambda step, features: tf_idf(step, counts(step, features)),
}
