"""A Python model, which is served as the object that it is, with its files in the bundle."""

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
from laya_plugins.build.pack.source import Predictions, Source
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import MANIFEST, Kind, self_test, statistics
from shared_core.toolkit.models import python_model

log = logging.getLogger("laya_plugins")

TRIED_ROWS = 8
_TAKEN = (MANIFEST, "rules.laya", statistics.FILE, self_test.FILE, "profiles")


def copy_files(given: str | os.PathLike[str], draft: Path) -> list[str]:
    """A file, or all that a folder holds, into the top of the bundle. Returns their names there."""
    if not isinstance(given, str | os.PathLike):
        raise UsageError("files is one path; put the model's files in a folder, and give that")
    path = Path(given)
    if not path.exists():
        raise UsageError(f"--files: there is no file or folder {path}")
    if draft.is_relative_to(path.resolve()):
        raise UsageError(f"--files: the new bundle is inside {path}; name a folder outside it")
    root, found = (path, sorted(path.rglob("*"))) if path.is_dir() else (path.parent, [path])
    names = [file.relative_to(root) for file in found if file.is_file()]
    names = [n for n in names if not any(p.startswith((".git", "__pycache__")) for p in n.parts)]
    for name in names:
        if name.parts[0] in _TAKEN:
            raise UsageError(f"--files: a bundle has its own {name.parts[0]}; rename yours")
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, draft / name)
    if not names:
        raise UsageError(f"--files: {path} is empty")
    return [name.as_posix() for name in names]


def source(spec: str, draft: Path, files: Sequence[str], kind: Kind | None) -> Source:
    model = python_model.make(spec, draft)
    if isinstance(model, dict) and model:  # one for each rung
        model = model.get("cpu", next(iter(model.values())))
    if not hasattr(model, "predict_proba") and not hasattr(model, "predict"):
        raise UsageError(f"what {spec} returns has no predict_proba() or predict(); add one")
    names = list(map(str, getattr(model, "feature_names_in_", ()))) or None
    classes = getattr(model, "classes_", None)
    classes = None if classes is None or isinstance(classes[0], np.ndarray) else classes
    classifies = hasattr(model, "predict_proba") or (classes is not None and kind != "scores")
    predict = python_model.probabilities_of(model) if classifies else model.predict
    takes_frame = False

    def given(sample: DataSample, columns: Sequence[InferredColumn]) -> Any:
        if takes_frame:
            return sample.as_frame(columns, names)
        if [column.type for column in columns] == ["text"]:
            return sample.texts(columns[0])
        if sample.is_array:
            return sample.as_given(columns, None)
        numbers = np.hstack([column.numbers(sample.frame) for column in columns])
        return numbers.astype(np.float32) if all(column.single for column in columns) else numbers

    def answer(sample: DataSample, columns: Sequence[InferredColumn]) -> Predictions:
        scores, picks = np.array(python_model.as_matrix(predict(given(sample, columns)))), None
        if classifies and classes is not None and hasattr(model, "predict"):
            with contextlib.suppress(KeyError):  # its predict gives something else than classes
                picks = fitted.picks(model.predict(given(sample, columns)), classes, None)
        return Predictions(
            scores, picks if picks is not None and len(picks) == len(scores) else None
        )

    def write(
        folder: Path, sample: DataSample, columns: Sequence[InferredColumn]
    ) -> dict[str, Any]:
        nonlocal takes_frame
        schema.take_as_they_are(sample, columns)
        takes_frame = not sample.is_sparse and _takes_frame(predict, sample, columns, names)
        keys: dict[str, Any] = {"factory": spec} | ({"files": list(files)} if files else {})
        if takes_frame:
            keys["dtypes"] = {column.name: _dtype(sample, column) for column in columns}
            _list_blanks(sample, columns)
        else:
            _check_codes(sample, columns)
            if (is_single := all(column.single for column in columns)) or sample.is_sparse:
                keys["input"] = "sparse" if sample.is_sparse else "array"
                keys["dtypes"] = {c.name: "float32" if is_single else "float64" for c in columns}
        return keys | _threshold(model)

    return Source(
        answer,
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
    """Without names, numbers go as an array and strings in a frame, unless it fails on that.

    If it takes its strings only with pandas' dtype `category`, the columns are marked so.
    """
    types, some = [column.type for column in columns], sample.with_rows(sample.frame[:TRIED_ROWS])
    if types == ["text"] and not names:
        return False

    def works(make: Callable[[], Any]) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                predict(make())
        except Exception:
            return False
        return True

    needs_frame = bool(names) or "text" in types
    coded = [column for column in columns if column.type == "category"]
    if not (needs_frame or coded) and works(lambda: some.as_array(columns).astype(np.float64)):
        return False
    if works(lambda: some.as_frame(columns, names)):
        return True
    if works(
        lambda: some.as_frame(
            [replace(c, categories=()) if c in coded else c for c in columns], names
        )
    ):
        for column in coded:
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


def _list_blanks(sample: DataSample, columns: Sequence[InferredColumn]) -> None:
    """An empty string is a value to the model, and would be missing to the bundle."""
    for column in (column for column in columns if column.type == "category"):
        cells = sample.frame[column.name].dropna().unique()
        blanks = (cell for cell in cells if isinstance(cell, str) and not cell.strip())
        column.values = list(dict.fromkeys([*column.values, *blanks]))


def _check_codes(sample: DataSample, columns: Sequence[InferredColumn]) -> None:
    schema.take_as_numbers(columns)
    for column in (column for column in columns if column.type == "category"):
        if sample.is_array:
            raise UsageError("a Python model is given strings in a DataFrame; have it take one")
        log.warning(
            "the model fails on a DataFrame, so it is given an array, with %r as its position in "
            "the feature's `values`; check that those are the codes of training",
            column.name,
        )


def _threshold(model: Any) -> dict[str, float]:
    last = fitted.last_step(model)
    if not isinstance(last, estimators.THRESHOLDS):
        return {}
    on_margins, threshold, is_first_positive = wrappers.threshold_of(last)
    return {} if on_margins else {"threshold": 1 - threshold if is_first_positive else threshold}
