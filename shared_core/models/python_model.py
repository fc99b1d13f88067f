"""A model that cannot be converted to ONNX, served as a Python object."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shared_core.api.errors import BundleError, show
from shared_core.api.rungs import RUNG_CODES
from shared_core.api.settings import Settings
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection
from shared_core.models import python_inputs
from shared_core.models.outputs import ModelOutputs
from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import Scorer, slots_of
from shared_core.stages.parse.fields import Field
from shared_core.system.timeouts import TimeoutWorker


def call_factory(spec: str, bundle: Path) -> Any:
    """Call the factory "package.module:factory", and return the model that it makes.

    The factory is passed the bundle's folder if it has a required argument.

    Raises:
        BundleError: The factory cannot be imported, or it raises.
    """
    module, _, name = spec.partition(":")
    try:
        factory = getattr(importlib.import_module(module), name)
        parameters = inspect.signature(factory).parameters.values()
        needs_folder = any(
            p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters
        )
        return factory(bundle) if needs_folder else factory()
    except Exception as error:
        raise BundleError(
            f"the model's factory {spec} failed with {error!r}; "
            'expected "package.module:factory", importable where the bundle is served'
        ) from error


def as_matrix(output: Any) -> Any:
    """Return a model's output as an array.

    scikit-learn gives multi-label probabilities as a list with a `[rows, 2]` array for each label.
    Those become `[rows, labels]`.
    """
    if isinstance(output, list) and np.ndim(output[0]) == 2:
        return np.stack([label[:, -1] for label in output], axis=1)
    return np.asarray(output)


def probabilities_of(model: Any) -> Callable[[Any], Any]:
    """Return the model's `predict_proba` or, if it has none, a one-hot version of `predict`."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba  # type: ignore[no-any-return]
    return lambda inputs: np.reshape(model.predict(inputs), (-1, 1)) == np.asarray(model.classes_)


class PythonModel:
    """A `Model` made by a factory, which returns one object or a dict of objects by rung.

    Each object gets one call at a time, so it needs no lock.
    """

    gpu_batch_rows: int | None = None

    def __init__(
        self,
        allowed: Sequence[str],
        folder: Folder,
        section: ModelSection,
        inputs: Sequence[Field],
        examples: Batch,
    ) -> None:
        spec = _allowed_factory(section, allowed)
        files = {name: folder.digest(name) for name in section.files}
        factory_result = call_factory(spec, folder.root)
        models = factory_result if isinstance(factory_result, dict) else {"cpu": factory_result}
        if not models or not models.keys() <= RUNG_CODES.keys():
            raise BundleError(f"setting model: {spec} returns a dict, so its keys must be rungs")
        self._scorers = {
            rung: _scorer(spec, models[rung], section, inputs)
            for rung in RUNG_CODES
            if rung in models
        }
        self._outputs = ModelOutputs(section, spec)
        self._examples = examples
        slots = python_inputs.integer_slots(inputs, section.dtypes)
        examples.values[:, slots] = examples.values[:, slots].round()  # the model may need integers
        self._texts = [field for field in inputs if field.type == "text"]

        model = next(iter(models.values()))
        fingerprint = getattr(model, "fingerprint", None)
        self.is_pinned = fingerprint is not None
        self.width = len(section.classes)
        self.slots = slots_of(inputs)
        self.digest = digest_of(
            [spec, str(fingerprint() if callable(fingerprint) else fingerprint)],
            [section.kind, section.classes, section.scores],
            [(field.feature, field.digest) for field in inputs],
            # A bundle without these keeps its digest.
            *filter(None, [files, section.dtypes and [section.dtypes, section.input]]),
        )

    def rungs(self, settings: Settings) -> Mapping[str, Callable[[], Scorer]]:
        def load(score: Scorer) -> Scorer:
            with_timeout = TimeoutWorker(score, self._size, settings.hang_ms / 1000)
            return self._outputs.checked(with_timeout, self._examples)

        return {rung: partial(load, score) for rung, score in self._scorers.items()}

    def trim(self, top_rung: str) -> None:
        pass

    def may_hang(self, rung: str) -> bool:
        """The user's code can do anything."""
        return True

    def _size(self, batch: Batch, rows: Rows) -> float:
        """Estimate the work in a call, in records. A long text counts as many records."""
        texts = (text for field in self._texts for text in field.strings_in(batch, rows))
        return len(rows) + sum(map(len, texts)) / 32


def _allowed_factory(section: ModelSection, allowed: Sequence[str]) -> str:
    """Return the factory to call. A bundle is data, so the deployment must allow its factory."""
    if section.factory in allowed or (section.factory is None and len(allowed) == 1):
        return section.factory or allowed[0]
    if section.factory:
        raise BundleError(
            f"its model is made by {show(section.factory)}, which the setting `model` does not "
            "name; if you trust that code, add it there (LAYA_PLUGINS_MODEL, separated by commas)"
        )
    if allowed:
        raise BundleError(
            f"the setting `model` names several factories; give this bundle's as model.factory in "
            f"{MANIFEST}"
        )
    raise BundleError(
        f'{MANIFEST} has no model.path; add it, or set model="package.module:factory" '
        "(LAYA_PLUGINS_MODEL) to serve a Python object"
    )


def _scorer(spec: str, model: Any, section: ModelSection, inputs: Sequence[Field]) -> Scorer:
    method = "predict" if section.kind == "scores" else "predict_proba"
    if not hasattr(model, method) and not (
        section.kind == "classes" and hasattr(model, "classes_")
    ):
        raise BundleError(f"setting model: the object from {spec} has no {method}(); add one")
    model_classes = [str(name) for name in getattr(model, "classes_", ())]
    if sorted(model_classes) == sorted(section.classes) and model_classes != list(section.classes):
        raise BundleError(f"{spec} gives {model_classes}; list model.classes in that order")
    predict = model.predict if section.kind == "scores" else probabilities_of(model)
    outputs = ModelOutputs(section, spec)
    if section.dtypes and section.input in ("array", "sparse"):
        read_inputs = python_inputs.matrix_reader(inputs, section.dtypes, section.input == "sparse")
    else:
        wants_frame = bool(section.dtypes) or hasattr(model, "feature_names_in_")
        read_inputs = python_inputs.reader(inputs, wants_frame, section.dtypes)

    def score(batch: Batch, rows: Rows) -> Scores:
        # The scores are copied, since the model may reuse its output array.
        return outputs.scores(np.array(as_matrix(predict(read_inputs(batch, rows)))), len(rows))

    return python_inputs.with_stable_dtypes(score, inputs, section.dtypes)
