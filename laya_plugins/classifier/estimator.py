"""`LayaClassifier`, which follows scikit-learn's conventions without depending on it."""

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

_CACHE_KEY_NAMES = {"cache_size": "size", "random_state": "seed"}
"""The arguments that have another name in `[cache]`."""

_open_lock = work_lock()


class LayaClassifier:
    """Wraps a model in the cache, and offers `predict` and `predict_proba`.

    Setting any argument, or calling `fit`, empties the cache. The wrapper is thread-safe, and
    pickling it leaves out the cached entries.

    Args:
        model: Anything with `predict_proba`, an XGBoost or LightGBM booster, an ONNX Runtime
            session, a PyTorch or Keras model, or a function from inputs to probabilities.
        model_version: A label for the model. Change it when you modify the model in place, to
            empty the cache.
        max_disagreement: The share of answers that may differ from the model's own. With `None`
            there is no such limit, and the next three thresholds alone decide what is a hit.
            Otherwise, any of them that you set is an additional minimum.
        reuse_threshold: The minimum confidence of the nearest entry (0.95 without a limit).
        similarity_threshold: The minimum cosine similarity (0.92 without a limit).
        min_observations: The minimum number of agreeing neighbours (5 without a limit).
        cache_size: The maximum number of entries.
        reference: Sample inputs from which to learn how to scale and weight the features or, in
            "learned" mode, on which to teach the student.
        bypass: "auto" skips the cache while it is slower than the model. "never" always uses it.
        random_state: A seed that makes hashing, audits and learning reproducible.
        mode: "similar" reuses the scores of a similar input. "learned" trains a small student on
            the model's answers, which suits texts.

    Raises:
        LayaError: An argument is invalid, or the model gives no probabilities.
    """

    mode: str = "similar"  # for pickles that are older than this argument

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
        mode: Literal["similar", "learned"] = "similar",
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
        self.mode = mode
        self._fitted_on: Any = None
        self._cached: CachedModel | None = None
        self._section()
        models.scoring_function(model)

    def predict_proba(self, X: Any) -> Any:  # noqa: N803
        """Return the model's probabilities, at FP32 precision. Logits are converted to them.

        Args:
            X: An array, tensor, DataFrame, sparse matrix or list of texts. Any other input goes
                to the model uncached.

        Returns:
            A `[rows, classes]` array, or a list of `[rows, 2]` arrays if the model returns one
            for each label. A row for which the model gives NaN is NaN.

        Raises:
            LayaError: An argument is invalid, or the model's output cannot be read as
                probabilities. The model's own exceptions pass through unchanged.
        """
        cached = self._cached or self._open()
        scores = cached.scores(X).astype(cached.dtype, copy=False)
        return [np.stack([1 - p, p], axis=1) for p in scores.T] if cached.gives_lists else scores

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """Return the predicted class of each row.

        Args:
            X: The inputs, as for `predict_proba`.

        Returns:
            Each row's most probable class, or the class that a tuned scikit-learn threshold
            selects. For a multi-label model, a `[rows, labels]` array of 0 and 1.

        Raises:
            LayaError: The model gives NaN for a row, or as for `predict_proba`.
        """
        cached = self._cached or self._open()
        scores = cached.scores(X)
        if math.isnan(scores.sum()):
            row = np.isnan(scores).any(axis=1).argmax()
            raise UsageError(f"the model gave NaN for row {row}; predict_proba shows which rows")
        classes = getattr(self.model, "classes_", None)
        if cached.output_kind == models.OutputKind.LABELS:
            chosen = (scores >= ABOVE_HALF).astype(np.int64)
            if cached.gives_lists and isinstance(classes, list):
                return np.stack(
                    [names[index] for names, index in zip(classes, chosen.T, strict=True)], axis=1
                )
            return chosen
        if cached.threshold:
            column, threshold = cached.threshold
            chosen = np.where(scores[:, column] >= np.float32(threshold), column, 1 - column)
        else:
            chosen = scores.argmax(axis=1)
        return chosen if classes is None else np.asarray(classes)[chosen]

    def fit(self, X: Any, y: Any = None, **options: Any) -> Self:  # noqa: N803
        """Fit the wrapped model in place, if it is a scikit-learn model, and empty the cache.

        Args:
            X: The training inputs. A sample is kept, for use if `reference` is not set.
            y: The training labels.
            **options: Passed to the model's `fit`.

        Returns:
            This classifier.
        """
        if hasattr(self.model, "get_params"):
            self.model.fit(X, y, **options)
        self._fitted_on, self._cached = reference.subset(X), None
        return self

    def score(self, X: Any, y: Any) -> float:  # noqa: N803
        """Return the accuracy of `predict`.

        Args:
            X: The inputs, as for `predict_proba`.
            y: Their true classes or labels.

        Returns:
            The share of rows predicted correctly. A multi-label row must have every label right.

        Raises:
            LayaError: As for `predict`.
        """
        is_correct = self.predict(X) == np.asarray(y)
        return float(is_correct.reshape(len(is_correct), -1).all(axis=1).mean())

    def stats(self) -> dict[str, Any]:
        """Return the cache's counters.

        Returns:
            `{"cache": counters}`, as in `Runtime.stats`, with each class named by its position.
            The counters are empty until the first prediction.
        """
        return {"cache": self._cached.stats() if self._cached else {}}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, as scikit-learn's estimators do.

        Args:
            deep: Also include the wrapped model's parameters, with the prefix `model__`.

        Returns:
            The values, by name.
        """
        params = {name: getattr(self, name) for name in _PARAMETERS}
        model_params = self.model.get_params() if deep and hasattr(self.model, "get_params") else {}
        return params | {f"model__{name}": value for name, value in model_params.items()}

    def set_params(self, **params: Any) -> Self:
        """Change arguments, and empty the cache.

        Args:
            **params: The new values. A name with the prefix `model__` goes to the wrapped model.

        Returns:
            This classifier.

        Raises:
            LayaError: A name is not one of the constructor's arguments.
        """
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
        params = self.get_params(deep=False)
        keys = {_CACHE_KEY_NAMES.get(name, name): value for name, value in params.items()}
        keys["max_disagreement"] = "off" if self.max_disagreement is None else self.max_disagreement
        if isinstance(keys["seed"], np.random.RandomState | np.random.Generator):
            keys["seed"] = int.from_bytes(keys["seed"].bytes(4))
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in keys.items()}
        try:
            return msgspec.convert(plain, CacheSection)
        except msgspec.ValidationError as error:
            message, _, key = str(error).rstrip("`").partition(" - at `$.")
            name = next((name for name, alias in _CACHE_KEY_NAMES.items() if alias == key), key)
            raise UsageError(": ".join(filter(None, ["LayaClassifier", name, message]))) from None

    def _open(self) -> CachedModel:
        with _open_lock:
            if not self._cached:
                sample = self._fitted_on
                rows = reference.TAUGHT_ROWS if self.mode == "learned" else reference.SAMPLE_ROWS
                if self.reference is not None:
                    sample = reference.subset(self.reference, rows)
                self._cached = CachedModel(self.model, self._section(), sample)
            return self._cached

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value
        if name in _PARAMETERS:
            self._cached = None

    def __getattr__(self, name: str) -> Any:
        """Forward the model's fitted attributes, such as `classes_`."""
        if name.endswith("_") and not name.startswith("_"):
            return getattr(self.model, name)
        raise AttributeError(f"LayaClassifier has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cache. An ONNX Runtime session cannot be pickled, so store its graph."""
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
    """Stands in for an ONNX Runtime session in a pickle, and unpickles as a new session."""

    def __init__(self, kind: type, graph: bytes, providers: list[str]) -> None:
        self._reduce_value = kind, (graph, None, providers)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce_value
