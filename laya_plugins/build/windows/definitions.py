"""Reading the windows that `backfill`, `pack` and `train` are given: a TOML file, or a bundle."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from laya_plugins.errors import UsageError
from laya_plugins.io.toml import read_toml
from shared_core.api.errors import BundleError, suggest
from shared_core.api.settings import Settings
from shared_core.toolkit.batches import Shape
from shared_core.toolkit.bundles import MANIFEST, BundlePath, Folder, Manifest, read_manifest
from shared_core.toolkit.records import Parser, build_fields
from shared_core.toolkit.rules import Lists
from shared_core.toolkit.windows import (
    ACTION,
    MemoryStore,
    Windowed,
    Windows,
    WindowSlots,
    errors_located_at,
    open_windows,
    parse_condition,
    spans_in,
)

Table = dict[str, Any]
"""One `[[features]]` table of a manifest."""

LISTS = "lists"
EMPTY_WITHOUT_RECORDS = ("mean", "min", "max", "since_last")
_NO_MODEL = {"format": 1, "name": "windows", "version": "v1"}
_NO_MODEL |= {"model": {"path": "model.onnx", "classes": ["no", "yes"]}}


class Definitions:
    """The windowed features that have a `window`, and any fields that are declared beside them.

    Raises:
        UsageError: The file cannot be read, or a window is invalid.
    """

    def __init__(self, location: BundlePath) -> None:
        path = Path(location).expanduser()
        self.is_bundle = path.is_dir() or path.name == MANIFEST
        self.path = Folder(path).root / MANIFEST if self.is_bundle else path
        tables = self._read_tables()
        with self._as_bundle(tables) as (_, manifest):
            pairs = list(zip(manifest.features, tables, strict=True))
            self.windows = [f for f in manifest.windowed_features if f.window or not self.is_bundle]
            self._in_conditions = {window.name: _names_in(window) for window in self.windows}
        self.declared = {f.name: table for f, table in pairs if not isinstance(f, Windowed)}
        self.tables = {f.name: table for f, table in pairs if f in self.windows}
        for window in self.windows:
            if not (window.window and window.time):
                raise UsageError(
                    f'{self.path}: {window.name} needs a `window`, such as "1h", and a `time`, '
                    "which is the column with each record's time"
                )
            if ACTION in self._in_conditions[window.name] and ACTION not in self.declared:
                self.tables[window.name]["current"] = False  # as it is in serving
        if not self.windows:
            raise UsageError(f"{self.path} has no windowed feature with a `window`; add one")

    @property
    def columns(self) -> list[str]:
        """The names of the fields that the windows read."""
        return list(dict.fromkeys([*(window.id for window in self.windows), *self._computed_from]))

    @property
    def only_ids(self) -> set[str]:
        """Those of `columns` that only identify a record."""
        return set(self.columns) - set(self._computed_from)

    @property
    def _computed_from(self) -> list[str]:
        read = ((w.time, *w.keys, w.measured, *self._in_conditions[w.name]) for w in self.windows)
        return [name for names in read for name in names if name]

    @property
    def counts_actions(self) -> bool:
        """Whether the column `action` is each record's final action, and not one of its fields."""
        is_read = any(ACTION in names for names in self._in_conditions.values())
        return is_read and ACTION not in self.declared

    @property
    def not_for_training(self) -> list[str]:
        """The columns that a model must not learn from: the id, the time and the final action."""
        return [*filter(self.is_required, self.columns), *[ACTION] * self.counts_actions]

    def is_required(self, name: str) -> bool:
        """Return whether every record needs this field."""
        return any(name in (window.id, window.time) for window in self.windows)

    def field(self, name: str, types_in_data: Mapping[str, str]) -> Table:
        """Return the feature for one of `columns`: as declared, or else as the windows use it."""
        if name in self.declared:
            return self.declared[name]
        if name not in types_in_data:
            hint = suggest(name, types_in_data)
            raise UsageError(f"{self.path} reads {name!r}, which the data lacks; {hint}")
        windows, kind = self.windows, types_in_data[name]
        is_compared = any(name in names for names in self._in_conditions.values())
        is_key = any(name in (*window.keys, window.measured) for window in windows)
        if any(name == w.time for w in windows):
            kind = "time"
        elif any(name == w.measured and w.aggregate != "distinct" for w in windows):
            kind = "number"
        elif self.is_required(name) or (kind != "bool" and (is_key or not is_compared)):
            kind = "id"  # as a number, a long card number would lose its last digits
        elif kind == "id":
            kind = "category"
        table: Table = {"name": name, "type": kind}
        is_required = self.is_required(name) or (name == ACTION and self.counts_actions)
        table |= {} if is_required else {"optional": True}
        return table | ({} if kind in ("id", "time") else {"model": False})

    def open(self, fields: Sequence[Table]) -> tuple[Parser, Windows]:
        """Return the parser for records with these fields, and the stage that reads its batches."""
        settings = Settings.resolve()
        with self._as_bundle([*fields, *self.tables.values()]) as (folder, manifest):
            all_fields = build_fields(manifest.features, folder, settings)
            spans = spans_in((), (), all_fields)
            slots = WindowSlots.after(spans)
            windows = open_windows(
                bundle_name=manifest.name,
                features=manifest.windowed_features,
                spans=spans,
                fields=all_fields,
                actions=(),
                lists=Lists(folder),
                store=MemoryStore(0),
                max_skew=0,
                max_condition_depth=settings.max_condition_depth,
            )
        assert windows
        return Parser(all_fields, Shape(slots.action + 1, counts=slots.counts), settings), windows

    def copy_lists(self, bundle: Path) -> None:
        """Copy the lists beside the definitions into a bundle, if a condition may read them."""
        lists = self.path.with_name(LISTS)
        if lists.is_dir() and any("@" in (window.when or "") for window in self.windows):
            shutil.copytree(lists, bundle / LISTS, dirs_exist_ok=True)

    def _read_tables(self) -> list[Table]:
        document = read_toml(self.path)
        if not self.is_bundle and (others := sorted(document.keys() - {"features"})):
            raise UsageError(f"{self.path} holds only [[features]]; remove {others[0]!r}")
        return document.get("features", [])  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _as_bundle(self, tables: Sequence[Table]) -> Iterator[tuple[Folder, Manifest]]:
        """Check features as a manifest's are checked. Errors name the user's file."""
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, MANIFEST).write_text(
                tomli_w.dumps(_NO_MODEL | {"features": tables}), encoding="utf-8"
            )
            folder = Folder(scratch)
            try:
                manifest = read_manifest(folder)
                folder.root = self.path.parent.resolve()
                yield folder, manifest
            except BundleError as error:
                raise UsageError(error.message.replace(MANIFEST, str(self.path), 1)) from None


def _names_in(window: Windowed) -> list[str]:
    with errors_located_at(f"{MANIFEST}: feature {window.name}"):
        return sorted(parse_condition(window.when).names()) if window.when else []
