"""Puts a new model into a copy of an existing bundle, keeping everything that the user wrote."""

import logging
import re
import shutil
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from laya_plugins import offline
from laya_plugins.deploy.export.files import copy_bundle
from laya_plugins.errors import UsageError
from shared_core.api.errors import BundleError
from shared_core.toolkit.bundles import (
    MANIFEST,
    Folder,
    ModelSection,
    read_manifest,
    self_test,
    statistics,
)
from shared_core.toolkit.models import margin

log = logging.getLogger("laya_plugins")

_FILE_KEYS = ("path", "question", "tokenizer", "encoder", "vectorizer", "table")

# These keys describe the old model, so they are removed with it. Every other key is kept.
_MODEL_KEYS = {"scores", "input", "output", "factory", "files", "dtypes", *_FILE_KEYS}
_MODEL_INPUT_KEYS = {"model", "mean", "std", "buckets", "period", "encoding", "values", "size"}
_MODEL_INPUT_KEYS |= {"max_tokens", "truncation", "pooling", "normalize", "structured", *_FILE_KEYS}
_MODEL_INPUT_KEYS |= {"prefix", "join", "pair"}
_TYPE_INDEPENDENT_KEYS = {"optional", "sensitive", "match"}


def next_version(version: str) -> str:
    """Increment the trailing number, so "v1" becomes "v2". Append ".2" if there is none."""
    found = re.fullmatch(r"(.*?)(\d{1,18})", version)
    return f"{found[1]}{int(found[2]) + 1}" if found else f"{version}.2"


def check_no_rule_is_lost(bundle: Path, remedy: str, generated_gates: int = 0) -> None:
    """Raise `UsageError`, ending with `remedy`, if overwriting would lose rules or gates.

    `generated_gates` is the number of gates that the calling command may itself have written.
    """
    if not (bundle / MANIFEST).is_file():
        return
    manifest = read_manifest(folder := Folder(bundle))
    text = folder.text(manifest.rules.path) if manifest.rules else ""
    if re.search(r"(?m)^[ \t]*[^#\s]", text) or len(manifest.gate) > generated_gates:
        raise UsageError(f"{bundle} has rules or gates, which would be lost; {remedy}")


def inherited_classes(
    old: ModelSection, model_classes: Sequence[str] | None
) -> Sequence[str] | None:
    """Return the old bundle's class names if the new model has the same outputs, else `None`."""
    if model_classes is None or tuple(model_classes) == (old.trained_as or old.classes):
        return old.classes
    are_numbers = all(re.fullmatch(r"[-\d.]+|True|False", name) for name in model_classes)
    return old.classes if are_numbers and not old.trained_as else None


def inherit(draft: Path, old: Path, for_windows: Collection[str] = ()) -> None:
    """Merge the manifest and files of the bundle at `old` into the newly packed `draft`.

    The draft keeps its name, its version, its model and the features that the model reads. It
    also keeps `for_windows`: its windows, and those of their fields that the old bundle lacks.
    """
    folder = Folder(old)
    merged: Any = tomlkit.parse(folder.text(MANIFEST))  # tomlkit preserves comments
    old_manifest, new_manifest = merged.unwrap(), tomllib.loads(Folder(draft).text(MANIFEST))
    old_inputs = {feature.name for feature in read_manifest(folder).model_features}
    old_windows = {feature.name for feature in read_manifest(folder).windowed_features}
    replaced = [
        old_manifest["model"],
        *(feature for feature in old_manifest["features"] if feature["name"] in old_inputs),
    ]
    if student := merged.get("cache", {}).pop("student", None):  # it learned from the old model
        replaced.append({"path": str(student)})
    (draft / new_manifest["rules"]["path"]).unlink()
    _copy_user_files(folder.root, draft, replaced)

    merged["name"], merged["version"] = new_manifest["name"], new_manifest["version"]
    _replace_model(merged["model"], new_manifest["model"], folder)
    tables = {table["name"]: table for table in merged["features"]}
    new_inputs = {feature.name for feature in read_manifest(Folder(draft)).model_features}
    features = tomlkit.aot()
    for feature in (
        feature for feature in new_manifest["features"] if feature["name"] in new_inputs
    ):
        table = tables.pop(feature["name"], tomlkit.table())
        if "window" in feature:
            features.append(_update_table(table, feature, set(table) - {"match", "sensitive"}))
        elif feature["name"] in old_windows and feature["type"] == "number":
            takes_gaps = feature.get("optional", False) and table.get("optional", True)
            keys = {"type": table["type"], "optional": bool(takes_gaps)}
            features.append(_update_table(table, feature | keys, _MODEL_INPUT_KEYS))
        elif table.get("type") == feature["type"]:
            user_keys = {"default": table["default"]} if "default" in table else {}
            features.append(_update_table(table, feature | user_keys, _MODEL_INPUT_KEYS))
        else:
            if lost := set(table) - {*feature, *_MODEL_INPUT_KEYS, *_TYPE_INDEPENDENT_KEYS}:
                listed = ", ".join(sorted(lost))
                log.warning(
                    "%r is now a %s, and so loses its %s", feature["name"], feature["type"], listed
                )
            features.append(_update_table(table, feature, set(table) - _TYPE_INDEPENDENT_KEYS))
    for feature in new_manifest["features"]:
        is_kept = feature["name"] in for_windows and feature["name"] not in new_inputs
        if is_kept and ("window" in feature or feature["name"] not in tables):
            table = tables.setdefault(feature["name"], tomlkit.table())
            _update_table(table, feature, set(table))
    for name, table in tables.items():
        if name in old_inputs:  # rules may still need it
            needed = {"size"} if table["type"] == "vector" else {"values", "structured"}
            _update_table(table, {"model": False}, _MODEL_INPUT_KEYS - needed)
        features.append(table)
    merged["features"] = features
    text = tomlkit.dumps(merged).replace("\n\n\n[[features]]", "\n\n[[features]]")
    (draft / MANIFEST).write_text(text, encoding="utf-8")


def check_loads(draft: Path, old: Path, **settings: Any) -> None:
    """Raise `UsageError` if the merged bundle in `draft` fails to load."""
    try:
        offline.load(draft, rungs=["cpu"], **settings)
    except BundleError as error:
        raise UsageError(f"the new model does not fit {old}: {error.message}") from None


def _replace_model(table: Any, new: dict[str, Any], old: Folder) -> None:
    stale = _MODEL_KEYS | {"threshold"}
    if list(table.get("classes", ())) != new["classes"]:
        stale.add("trained_as")
    known_answers, threshold = self_test.read_known_answers(old), table.get("threshold")
    packed_threshold = known_answers and known_answers.threshold
    if threshold is not None and threshold != packed_threshold:  # the user set it
        if threshold != new.get("threshold"):
            log.warning(
                "your threshold of %s is kept, although the new model's threshold is %.4g",
                threshold,
                new.get("threshold", 0.5),
            )
        new = new | {"threshold": threshold}
    _update_table(table, new, stale)


def _update_table(table: Any, new: dict[str, Any], stale: Collection[str]) -> Any:
    """Update `table` in place with `new`, and delete the `stale` keys that `new` lacks."""
    for key in [key for key in table if key not in new and key in stale]:
        del table[key]
    table.update({key: value for key, value in new.items() if table.get(key) != value})
    return table


def _copy_user_files(old: Path, draft: Path, replaced: Sequence[dict[str, Any]]) -> None:
    """Copy rules, lists and other files from `old`, leaving out the old model's files."""
    copy_bundle(old, old_copy := draft / ".old")
    stale = {table[key] for table in replaced for key in _FILE_KEYS if key in table}
    stale |= {name for table in replaced for name in table.get("files", ())}
    stale |= {MANIFEST, statistics.FILE, self_test.FILE, margin.FILE, "profiles", "training.npz"}
    for name in _files(old_copy):
        if not any(name.is_relative_to(path) for path in stale) and not (draft / name).exists():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (old_copy / name).rename(draft / name)
    shutil.rmtree(old_copy)


def _files(folder: Path) -> Iterator[Path]:
    return (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
