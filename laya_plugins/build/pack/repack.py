"""A new model in an old bundle's place, with all that the user wrote there kept."""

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

log = logging.getLogger("laya_plugins")

_FILE_KEYS = ("path", "question", "tokenizer", "encoder", "vectorizer", "table")

# These keys describe the old model itself, and go with it. Every other key is kept.
_OF_THE_MODEL = {"scores", "input", "output", "factory", "files", "dtypes", *_FILE_KEYS}
_OF_AN_INPUT = {"model", "mean", "std", "buckets", "period", "encoding", "values", "size"}
_OF_AN_INPUT |= {"max_tokens", "truncation", "pooling", "normalize", "structured", *_FILE_KEYS}
_OF_ANY_TYPE = {"optional", "sensitive", "match"}


def next_version(version: str) -> str:
    """After v1, v2."""
    found = re.fullmatch(r"(.*?)(\d{1,18})", version)
    return f"{found[1]}{int(found[2]) + 1}" if found else f"{version}.2"


def check_no_rule_is_lost(bundle: Path, remedy: str, own_gates: int = 0) -> None:
    """Before overwriting it. `own_gates` is how many the command itself may have written."""
    if not (bundle / MANIFEST).is_file():
        return
    manifest = read_manifest(folder := Folder(bundle))
    text = folder.text(manifest.rules.path) if manifest.rules else ""
    if re.search(r"(?m)^[ \t]*[^#\s]", text) or len(manifest.gate) > own_gates:
        raise UsageError(f"{bundle} has rules or gates, which would be lost; {remedy}")


def classes_after(old: ModelSection, given: Sequence[str] | None) -> Sequence[str] | None:
    """The old names, if the new model's own for its outputs say that they are the same outputs."""
    if given is None or tuple(given) == (old.trained_as or old.classes):
        return old.classes
    are_numbers = all(re.fullmatch(r"[-\d.]+|True|False", name) for name in given)
    return old.classes if are_numbers and not old.trained_as else None


def inherit(draft: Path, old: Path) -> None:
    """`draft` is a bundle as `pack` writes one. Its model and the model's features stay."""
    folder = Folder(old)
    merged: Any = tomlkit.parse(folder.text(MANIFEST))  # which keeps the comments
    was, new = merged.unwrap(), tomllib.loads(Folder(draft).text(MANIFEST))
    read = {own.name for own in read_manifest(folder).record_features if own.in_model}
    replaced = [was["model"], *(own for own in was["features"] if own["name"] in read)]
    (draft / new["rules"]["path"]).unlink()
    _copy_the_rest(folder.root, draft, replaced)

    merged["name"], merged["version"] = new["name"], new["version"]
    _replace_model(merged["model"], new["model"], folder)
    tables = {own["name"]: own for own in merged["features"]}
    inputs = {own.name for own in read_manifest(Folder(draft)).record_features if own.in_model}
    features = tomlkit.aot()
    for own in (own for own in new["features"] if own["name"] in inputs):
        table = tables.pop(own["name"], tomlkit.table())
        if table.get("type") == own["type"]:
            users = {"default": table["default"]} if "default" in table else {}
            features.append(_replace(table, own | users, _OF_AN_INPUT))
        else:
            if lost := set(table) - {*own, *_OF_AN_INPUT, *_OF_ANY_TYPE}:
                keys = ", ".join(sorted(lost))
                log.warning("%r is now a %s, and so loses its %s", own["name"], own["type"], keys)
            features.append(_replace(table, own, set(table) - _OF_ANY_TYPE))
    for name, table in tables.items():
        if name in read:  # rules may still need it
            needed = {"size"} if table["type"] == "vector" else {"values", "structured"}
            _replace(table, {"model": False}, _OF_AN_INPUT - needed)
        features.append(table)
    merged["features"] = features
    text = tomlkit.dumps(merged).replace("\n\n\n[[features]]", "\n\n[[features]]")
    (draft / MANIFEST).write_text(text, encoding="utf-8")


def check_it_loads(draft: Path, old: Path, **settings: Any) -> None:
    try:
        offline.load(draft, rungs=["cpu"], **settings)
    except BundleError as error:
        raise UsageError(f"the new model does not fit {old}: {error.message}") from None


def _replace_model(table: Any, new: dict[str, Any], old: Folder) -> None:
    stale = _OF_THE_MODEL | {"threshold"}
    if list(table.get("classes", ())) != new["classes"]:
        stale.add("trained_as")
    packed, threshold = self_test.read_known_answers(old), table.get("threshold")
    if threshold is not None and threshold != (packed and packed.threshold):  # the user set it
        if threshold != new.get("threshold"):
            log.warning(
                "your threshold of %s is kept, where the new model's own is %.4g",
                threshold,
                new.get("threshold", 0.5),
            )
        new = new | {"threshold": threshold}
    _replace(table, new, stale)


def _replace(table: Any, new: dict[str, Any], stale: Collection[str]) -> Any:
    for key in [key for key in table if key not in new and key in stale]:
        del table[key]
    table.update({key: own for key, own in new.items() if table.get(key) != own})
    return table


def _copy_the_rest(old: Path, draft: Path, replaced: Sequence[dict[str, Any]]) -> None:
    """Rules, lists and the like, and none of the old model's files."""
    copy_bundle(old, spare := draft / ".old")
    stale = {own[key] for own in replaced for key in _FILE_KEYS if key in own}
    stale |= {name for own in replaced for name in own.get("files", ())}
    stale |= {MANIFEST, statistics.FILE, self_test.FILE, "profiles", "training.npz"}
    for name in _files(spare):
        if not any(name.is_relative_to(own) for own in stale) and not (draft / name).exists():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (spare / name).rename(draft / name)
    shutil.rmtree(spare)


def _files(folder: Path) -> Iterator[Path]:
    return (own.relative_to(folder) for own in sorted(folder.rglob("*")) if own.is_file())
