"""Packs a Python model, which is served without conversion and keeps its files in the bundle."""

import contextlib
import logging
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.build.pack import fitted, schema
from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.convert import estimators, wrappers
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Predictions, SourceModel
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import MANIFEST, Kind, self_test, statistics
from shared_core.toolkit.models import python_model

log = logging.getLogger("laya_plugins")

TRIAL_ROWS = 8
_RESERVED_NAMES = (MANIFEST, "rules.laya", statistics.FILE, self_test.FILE, "profiles")


def copy_files(location: str | os.PathLike[str], draft: Path) -> list[str]:
    """Copy a file, or a folder's contents, into the bundle's top folder.

    Returns the paths of the copies, relative to the bundle.
    """
    if not isinstance(location, str | os.PathLike):
        raise UsageError(
            "files must be a single path; put the model's files in a folder, and give that folder"
        )
    path = Path(location)
    if not path.exists():
        raise UsageError(f"--files: there is no file or folder {path}")
    if draft.is_relative_to(path.resolve()):
        raise UsageError(f"--files: the new bundle is inside {path}; name a folder outside it")
    root, paths = (path, sorted(path.rglob("*"))) if path.is_dir() else (path.parent, [path])
    names = [file.relative_to(root) for file in paths if file.is_file()]
    names = [n for n in names if not any(p.startswith((".git", "__pycache__")) for p in n.parts)]
    for name in names:
        if name.parts[0] in _RESERVED_NAMES:
            raise UsageError(f"--files: a bundle has its own {name.parts[0]}; rename yours")
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, draft / name)
    if not names:
        raise UsageError(f"--files: {path} is empty")
    return [name.as_posix() for name in names]


def source(spec: str, draft: Path, files: Sequence[str], kind: Kind | None) -> SourceModel:
    """Call the factory that `spec` names ("package.module:factory"), and wrap its model."""
    model = python_model.call_factory(spec, draft)
    if isinstance(model, dict) and model:  # a dict from rung name to model
        model = model.get("cpu", next(iter(model.values())))
    if not hasattr(model, "predict_proba") and not hasattr(model, "predict"):
        raise UsageError(
            f"the object that {spec} returns has no predict_proba() or predict(); add one"
        )
    names = list(map(str, getattr(model, "feature_names_in_", ()))) or None
    classes = getattr(model, "classes_", None)
    classes = None if classes is None or isinstance(classes[0], np.ndarray) else classes
    classifies = hasattr(model, "predict_proba") or (classes is not None and kind != "scores")
    predict = python_model.probabilities_of(model) if classifies else model.predict
    takes_frame = False

    def model_input(sample: DataSample, columns: Sequence[InferredColumn]) -> Any:
        if takes_frame:
            return sample.as_frame(columns, names)
        if [column.type for column in columns] == ["text"]:
            return sample.texts(columns[0])
        if sample.is_array:
            return sample.as_model_input(columns, None)
        numbers = np.hstack([column.numbers(sample.frame) for column in columns])
        return numbers.astype(np.float32) if all(column.is_fp32 for column in columns) else numbers

    def predict_sample(sample: DataSample, columns: Sequence[InferredColumn]) -> Predictions:
        scores, predicted = (
            np.array(python_model.as_matrix(predict(model_input(sample, columns)))),
            None,
        )
        if classifies and classes is not None and hasattr(model, "predict"):
            with contextlib.suppress(KeyError):  # `predict` returned values that are not classes
                predicted = fitted.encode_predictions(
                    model.predict(model_input(sample, columns)), classes, None
                )
        return Predictions(
            scores, predicted if predicted is not None and len(predicted) == len(scores) else None
        )

    def write(
        folder: Path, sample: DataSample, columns: Sequence[InferredColumn]
    ) -> dict[str, Any]:
        nonlocal takes_frame
        schema.finalise_unconverted(sample, columns)
        takes_frame = not sample.is_sparse and _takes_frame(predict, sample, columns, names)
        keys: dict[str, Any] = {"factory": spec} | ({"files": list(files)} if files else {})
        if takes_frame:
            keys["dtypes"] = {column.name: _dtype(sample, column) for column in columns}
            _add_blank_categories(sample, columns)
        else:
            _check_array_categories(sample, columns)
            if (is_fp32 := all(column.is_fp32 for column in columns)) or sample.is_sparse:
                keys["input"] = "sparse" if sample.is_sparse else "array"
                keys["dtypes"] = {c.name: "float32" if is_fp32 else "float64" for c in columns}
        return keys | _threshold_keys(model)

    return SourceModel(
        predict_sample,
        write,
        kind=None if classifies else "scores",
        classes=None if classes is None or not classifies else [str(name) for name in classes],
        names=names,
        width=getattr(model, "n_features_in_", None) or None,
        settings={"model": spec},
    )


def _takes_frame(
    predict: Any, sample: DataSample, columns: Sequence[InferredColumn], names: Sequence[str] | None
) -> bool:
    """Decide whether the model must be given a DataFrame, by trying it on a few rows.

    A model without input names gets an array if the columns are numeric and a DataFrame if any
    holds strings, unless it fails on that form. If it accepts strings only in pandas' `category`
    dtype, this function also sets `categories` on those columns.
    """
    types, trial_sample = (
        [column.type for column in columns],
        sample.with_rows(sample.frame[:TRIAL_ROWS]),
    )
    if types == ["text"] and not names:
        return False

    def accepts(make_input: Callable[[], Any]) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                predict(make_input())
        except Exception:
            return False
        return True

    needs_frame = bool(names) or "text" in types
    category_columns = [column for column in columns if column.type == "category"]
    if not (needs_frame or category_columns) and accepts(
        lambda: trial_sample.as_array(columns).astype(np.float64)
    ):
        return False
    if accepts(lambda: trial_sample.as_frame(columns, names)):
        return True
    if accepts(
        lambda: trial_sample.as_frame(
            [replace(c, categories=()) if c in category_columns else c for c in columns], names
        )
    ):
        for column in category_columns:
            column.categories = ()
        return True
    return needs_frame


def _dtype(sample: DataSample, column: InferredColumn) -> str:
    dtype = sample.dtype(column)
    if column.type == "category":
        return "category" if sample.as_frame([column]).dtypes.iloc[0] == "category" else "object"
    if column.type in ("text", "vector"):
        return "object"
    if column.type == "bool":
        return "bool"
    return "int64" if dtype.kind in "iu" else "float32" if dtype == np.float32 else "float64"


def _add_blank_categories(sample: DataSample, columns: Sequence[InferredColumn]) -> None:
    """List blank strings as category values, since the bundle would read them as missing."""
    for column in (column for column in columns if column.type == "category"):
        cells = sample.frame[column.name].dropna().unique()
        blanks = (cell for cell in cells if isinstance(cell, str) and not cell.strip())
        column.values = list(dict.fromkeys([*column.values, *blanks]))


def _check_array_categories(sample: DataSample, columns: Sequence[InferredColumn]) -> None:
    """For a model that gets an array: refuse or warn about columns of string categories."""
    schema.numeric_categories_to_numbers(columns)
    for column in (column for column in columns if column.type == "category"):
        if sample.is_array:
            raise UsageError(
                "the data has strings, which a Python model can receive only in a DataFrame; "
                "make the model accept a DataFrame"
            )
        log.warning(
            "the model fails on a DataFrame, so it is given an array, with %r as its position in "
            "the feature's `values`; check that those positions are the codes used in training",
            column.name,
        )


def _threshold_keys(model: Any) -> dict[str, float]:
    """Return the manifest's `threshold` key, if the model has a threshold on its probability."""
    last = fitted.last_step(model)
    if not isinstance(last, estimators.THRESHOLD_CLASSIFIERS):
        return {}
    on_margins, threshold, is_first_positive = wrappers.threshold_of(last)
    return {} if on_margins else {"threshold": 1 - threshold if is_first_positive else threshold}
