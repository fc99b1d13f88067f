"""Opens the model that the user named: an object, a file, a folder, a hub name or a factory."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from laya_plugins.build.pack import factories, fitted, hub, model_files, networks
from laya_plugins.build.pack.convert.estimators import library_of
from laya_plugins.build.pack.graph import Unconvertible
from laya_plugins.build.pack.source import SourceModel
from shared_core.toolkit.bundles import Kind

_PYTHON_MODEL_ADVICE = """\
To serve the model as it is, pack a function that returns it, as "package.module:factory".
Save this as my_model.py:

    def load(bundle):
        import {module}
        return {loader}

Then run:

    laya-plugins pack my_model:load --files {file} --data {data}{label} --out {out}
    LAYA_PLUGINS_MODEL=my_model:load laya-plugins serve {out}"""


def is_factory(model: Any) -> bool:
    """Whether `model` is a string of the form "package.module:factory"."""
    return isinstance(model, str) and re.fullmatch(r"[\w.]{2,}:\w+", model) is not None


def open_model(
    model: Any, draft: Path, files: Sequence[str], kind: Kind | None, prefix: str | None
) -> SourceModel:
    """Load `model` if it is a name or a path, and wrap it according to its library."""
    if isinstance(model, SourceModel):  # from `train`
        return model
    if is_factory(model):
        return factories.source(model, draft, files, kind)
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        is_folder = path.is_dir() and not (path / model_files.MLMODEL).is_file()
        if is_folder or (not path.exists() and _is_hub_name(str(model))):
            return hub.classifier(path if is_folder else str(model), prefix)
        model = model_files.read(path)
    if isinstance(model, onnx.ModelProto):
        return networks.from_onnx(model)
    if not (library := library_of(model)):
        raise Unconvertible(f"a {type(model).__name__}")
    return networks.from_torch(model) if library == "torch" else fitted.source(model)


def python_model_advice(model: Any, data: Any, out: Path, label: str | None) -> str:
    """Return instructions, with the user's paths, for serving a model without conversion."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    file, module, loader = model_files.factory_code(path)
    text = _PYTHON_MODEL_ADVICE.format(
        module=module,
        loader=loader,
        file=shlex.quote(str(file)),
        data=shlex.quote(str(data)) if isinstance(data, str | os.PathLike) else "sample.csv",
        label=f" --label {shlex.quote(label)}" if label else "",
        out=shlex.quote(str(out)),
    )
    save_hint = '\n\nFirst save the model, with joblib.dump(model, "model.joblib").'
    if module.startswith("mlflow"):
        text += "\n\nSet MLFLOW_DISABLE_TELEMETRY=true wherever it loads, or MLflow reports usage."
    return text + save_hint * (file.name == "model.joblib" and not (path and path.exists()))


def _is_hub_name(name: str) -> bool:
    """Whether `name` is a hub name. This is strict, so a mistyped path is not sent to the hub."""
    return (
        bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))
        and Path(name).suffix not in model_files.SUFFIXES
        and not Path(name).parent.exists()
    )
