"""Choosing and loading the kind of model that a bundle has."""

from collections.abc import Sequence

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection
from shared_core.bundle.question import Question
from shared_core.models.checkpoint_model import CheckpointModel
from shared_core.models.onnx_model import OnnxModel
from shared_core.models.python_model import PythonModel
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import Model
from shared_core.stages.parse.fields import Field


def open_model(
    folder: Folder,
    section: ModelSection,
    question: Question | None,
    fields: Sequence[Field],
    examples: Batch,
    settings: Settings,
) -> Model:
    """Load a bundle's model: a checkpoint, a Python object or an ONNX graph.

    `examples` are the records on which each rung will be checked and warmed up.

    Raises:
        BundleError: The model cannot be loaded, or does not fit the manifest.
    """
    inputs = [field for field in fields if field.in_model]
    if not inputs:
        raise BundleError(f"{MANIFEST}: no feature reaches the model; list those that it takes")
    if question:
        return CheckpointModel(folder, section, question, inputs, examples)
    if section.path is None:
        return PythonModel(settings.model or (), folder, section, inputs, examples)
    return OnnxModel(folder, section, inputs, examples)
