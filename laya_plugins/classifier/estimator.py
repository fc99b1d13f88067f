"""`LayaClassifier`, which follows scikit-learn's conventions and needs none of its code."""

import inspect
import math
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from laya_plugins.classifier import models, reference
from laya_plugins.classifier.cached import ABOVE_HALF, CachedModel
from laya_plugins.errors import UsageError
from shared_core.api.errors import suggest
from shared_core.toolkit.batches import work_lock
from shared_core.toolkit.bundles import CacheSection

_KEYS = {"cache_size": "size", "random_state": "seed"}
"""The arguments that `[cache]` has under another name."""

_opening = work_lock()


class LayaClassifier:
    """A model behind the similarity cache, with its `predict` and `predict_proba`.

    `max_disagreement` is the share of answers that may differ from the model's own. With `None`
    the three thresholds decide (by default 0.95, 0.92 and 5); otherwise any that are given are
    floors. `reference` is a sample of inputs to learn the scaling from. Changing an argument, or
    calling `fit`, empties the cache: so change `model_version` if the model changes in place.
    """

    def __init__(
        self,
        model: Any,
        *,
        model_version: str,
        max_disagreement: float | None = 0.001,
        reuse_threshold: float | None = None,
        similarity_threshold: float | None = None,
        min_observations: int | None = None,
        cache_size: int = 200_000,
        reference: Any = None,
        bypass: Literal["auto", "never"] = "auto",
        random_state: int | None = None,
    ) -> None:
        self.model = model
        self.model_version = model_version
        self.max_disagreement = max_disagreement
        self.reuse_threshold = reuse_threshold
        self.similarity_threshold = similarity_threshold
        self.min_observations = min_observations
        self.cache_size = cache_size
        self.reference = reference
        self.bypass = bypass
        self.random_state = random_state
        self._fitted_on: Any = None
        self._cached: CachedModel | None = None
        self._section()
        models.caller(model)

    def predict_proba(self, X: Any) -> Any:  # noqa: N803
        """As the model's own, to FP32's precision. Logits are turned into probabilities."""
        cached = self._cached or self._open()
        scores = cached.scores(X).astype(cached.dtype, copy=False)
        return [np.stack([1 - p, p], axis=1) for p in scores.T] if cached.gives_lists else scores

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """The likeliest class or, for a multi-label model, a 0 or 1 for each label."""
        cached = self._cached or self._open()
        scores = cached.scores(X)
        if math.isnan(scores.sum()):
            row = np.isnan(scores).any(axis=1).argmax()
            raise UsageError(f"the model gave NaN for row {row}; predict_proba shows which rows")
        classes = getattr(self.model, "classes_", None)
        if cached.reading == models.Reading.LABELS:
            chosen = (scores >= ABOVE_HALF).astype(np.int64)
            if cached.gives_lists and isinstance(classes, list):
                return np.stack(
                    [own[at] for own, at in zip(classes, chosen.T, strict=True)], axis=1
                )
            return chosen
        if cached.threshold:
            column, at = cached.threshold
            chosen = np.where(scores[:, column] >= np.float32(at), column, 1 - column)
        else:
            chosen = scores.argmax(axis=1)
        return chosen if classes is None else np.asarray(classes)[chosen]

    def fit(self, X: Any, y: Any = None, **options: Any) -> Self:  # noqa: N803
        """Fit a scikit-learn model in place. Some of `X` is kept, in case there is no reference."""
        if hasattr(self.model, "get_params"):
            self.model.fit(X, y, **options)
        self._fitted_on, self._cached = reference.subset(X), None
        return self

    def score(self, X: Any, y: Any) -> float:  # noqa: N803
        """The share of rows that `predict` gets wholly right."""
        right = self.predict(X) == np.asarray(y)
        return float(right.reshape(len(right), -1).all(axis=1).mean())

    def stats(self) -> dict[str, Any]:
        """As `Runtime.stats`, with each class named by its position."""
        return {"cache": self._cached.stats() if self._cached else {}}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _PARAMETERS}
        inner = self.model.get_params() if deep and hasattr(self.model, "get_params") else {}
        return own | {f"model__{name}": value for name, value in inner.items()}

    def set_params(self, **params: Any) -> Self:
        for name, value in sorted(params.items(), key=lambda pair: "__" in pair[0]):
            if name.startswith("model__"):
                self.model.set_params(**{name.removeprefix("model__"): value})
            elif name in _PARAMETERS:
                setattr(self, name, value)
            else:
                raise UsageError(f"unknown argument {name!r}; {suggest(name, _PARAMETERS)}")
        self._cached = None
        return self

    def _section(self) -> CacheSection:
        given = self.get_params(deep=False)
        keys = {_KEYS.get(name, name): value for name, value in given.items()}
        keys["max_disagreement"] = "off" if self.max_disagreement is None else self.max_disagreement
        if isinstance(keys["seed"], np.random.RandomState | np.random.Generator):
            keys["seed"] = int.from_bytes(keys["seed"].bytes(4))
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in keys.items()}
        try:
            return msgspec.convert(plain | {"mode": "similar"}, CacheSection)
        except msgspec.ValidationError as error:
            what, _, key = str(error).rstrip("`").partition(" - at `$.")
            name = next((name for name, other in _KEYS.items() if other == key), key)
            raise UsageError(f"LayaClassifier: {name}: {what}") from None

    def _open(self) -> CachedModel:
        with _opening:
            if not self._cached:
                given = self.reference
                sample = self._fitted_on if given is None else reference.subset(given)
                self._cached = CachedModel(self.model, self._section(), sample)
            return self._cached

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value
        if name in _PARAMETERS:
            self._cached = None

    def __getattr__(self, name: str) -> Any:
        """What the model has learned, such as `classes_`."""
        if name.endswith("_") and not name.startswith("_"):
            return getattr(self.model, name)
        raise AttributeError(f"LayaClassifier has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        """The cache is left behind. A session, which does not pickle, goes as its graph."""
        state = self.__dict__ | {"_cached": None}
        if models.is_session(session := self.model):
            graph = session._model_bytes or Path(session._model_path).read_bytes()
            state["model"] = _Session(type(session), graph, session.get_providers())
        return state

    def __sklearn_is_fitted__(self) -> bool:
        return not hasattr(self.model, "get_params") or hasattr(self.model, "classes_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.base import BaseEstimator, ClassifierMixin

        class Classifier(ClassifierMixin, BaseEstimator): ...  # type: ignore[misc]

        model = self.model if hasattr(self.model, "__sklearn_tags__") else Classifier()
        return model.__sklearn_tags__()

    def __repr__(self) -> str:
        return f"LayaClassifier({self.model!r}, model_version={self.model_version!r})"


_PARAMETERS = tuple(inspect.signature(LayaClassifier).parameters)


class _Session:
    """Unpickles as a session."""

    def __init__(self, kind: type, graph: bytes, providers: list[str]) -> None:
        self._recipe = kind, (graph, None, providers)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe
