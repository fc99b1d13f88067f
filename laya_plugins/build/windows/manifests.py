"""Declaring windows in a new bundle, whose model was built on their values as plain numbers."""

import logging
from pathlib import Path
from typing import Any

import tomlkit

from laya_plugins.build.windows.definitions import EMPTY_WITHOUT_RECORDS, Definitions, Table
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import MANIFEST, Folder, read_manifest
from shared_core.toolkit.windows import ACTION

log = logging.getLogger("laya_plugins")


def declare_windows(draft: Path, definitions: Definitions) -> None:
    """Turn the draft's columns that are windows into windows, and add the fields that they read."""
    folder = Folder(draft)
    document: Any = tomlkit.parse(folder.text(MANIFEST))
    inputs = {feature.name for feature in read_manifest(folder).model_features}
    tables: dict[str, Table] = {table["name"]: table.unwrap() for table in document["features"]}
    types = dict.fromkeys(definitions.columns, "category") | {
        n: t["type"] for n, t in tables.items()
    }
    is_action_an_outcome = definitions.counts_actions and ACTION not in inputs
    if is_action_an_outcome:
        tables.pop(ACTION, None)
    for name in definitions.columns:
        if name in inputs and definitions.is_required(name):
            raise UsageError(
                f"the model reads {name!r}, which is the id or the time of a window; "
                "train it without that column"
            )
        if name in inputs:
            _check_declaration(definitions, tables[name])
        elif not (name == ACTION and is_action_an_outcome):
            field = definitions.field(name, types)
            tables[name] = (
                field if field["type"] in ("id", "time", "ip") else field | {"model": False}
            )
    for window in definitions.windows:
        name, table = window.name, definitions.tables[window.name]
        tables[name] = (
            _as_input(table, tables[name]) if name in inputs else table | {"model": False}
        )
        if name in inputs and tables[name].get("optional") is False:  # so its key is needed too
            for key in set(window.keys) - inputs - definitions.declared.keys():
                tables[key].pop("optional", None)
    if inputs.isdisjoint(definitions.tables):
        log.warning("the model reads none of the windows; train it on what `backfill` returns")
    for table in document["features"]:  # in place, to keep the comments
        if new := tables.pop(table["name"], None):
            for key in table.keys() - new.keys():
                del table[key]
            table.update(new)
    if is_action_an_outcome:
        names = [table["name"] for table in document["features"]]
        if ACTION in names:
            del document["features"][names.index(ACTION)]
    for new in tables.values():
        document["features"].append(new)
    (draft / MANIFEST).write_text(tomlkit.dumps(document), encoding="utf-8")
    definitions.copy_lists(draft)


def _check_declaration(definitions: Definitions, model_input: Table) -> None:
    """Refuse a field that the windows were told to read in another way than the model reads it."""
    name = model_input["name"]
    declared = definitions.declared.get(name, model_input)
    if declared.get("default", model_input.get("default")) != model_input.get("default"):
        raise UsageError(
            f"{definitions.path} gives {name!r} a `default`, but the model reads {name!r} without "
            "it; remove the default, and fill that column's gaps in the data"
        )


def _as_input(window: Table, column: Table) -> Table:
    name = window["name"]
    if column["type"] not in ("number", window["type"]):
        raise UsageError(
            f"the model takes the window {name!r} as a {column['type']}; give a number"
        )
    takes_gaps = window.get("optional", True) and column.get("optional", False)
    if not takes_gaps and window["type"] in EMPTY_WITHOUT_RECORDS and "default" not in window:
        log.warning(
            "the model takes no missing value for %r, so a record whose window is empty goes to "
            "the fallback; if you filled such gaps for training, give the window that `default`",
            name,
        )
    encoding = {key: value for key, value in column.items() if key not in ("type", "optional")}
    own_keys = {key: value for key, value in window.items() if key not in _MODEL_KEYS}
    return own_keys | encoding | ({} if takes_gaps else {"optional": False})


_MODEL_KEYS = ("model", "optional", "clip", "mean", "std", "buckets", "encoding", "period")
"""The keys of a window that say how a model takes it. A new model brings its own."""
