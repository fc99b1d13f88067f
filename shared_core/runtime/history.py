"""The archive in the trace's folder: a copy of each bundle, and a history of changes."""

import datetime
import fcntl
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from shared_core.api.errors import BundleError
from shared_core.bundle import provenance
from shared_core.pipeline.pipeline import LoadedBundle
from shared_core.system import drafts

BUNDLES = "bundles"
HISTORY = "history.jsonl"
LEAVES = ".provenance.json"


class Archive:
    """Stores bundles by digest, and appends to the history. Many processes may share one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        drafts.remove_abandoned(folder / BUNDLES)

    def store(self, bundle: LoadedBundle, is_unchanged: Callable[[], bool]) -> None:
        """Copy a bundle into the archive, unless it is already there.

        Args:
            bundle: The loaded bundle.
            is_unchanged: Returns whether the bundle's folder is still as it was when it was loaded.

        Raises:
            BundleError: The archive is inside the bundle, or the bundle changed while it was
                loaded.
            OSError: The files cannot be copied.
        """
        if self._folder.resolve().is_relative_to(bundle.root):
            raise BundleError("setting trace_dir: it is inside the bundle; name a folder outside")
        if (target := self._folder / BUNDLES / bundle.digest).is_dir():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafts.draft_folder(target.parent) as scratch:
            draft = scratch / "bundle"
            for name in bundle.files:  # only the files that were read, as the folder may hold data
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(bundle.root / name, draft / name)
            (draft / LEAVES).write_text(json.dumps(bundle.leaves))
            if not is_unchanged():
                raise BundleError(f"{bundle.root} changed as it was being loaded; try again")
            try:
                draft.rename(target)
            except OSError:
                if not target.is_dir():  # if it exists, another replica archived the bundle first
                    raise

    def add_to_history(self, role: Literal["serving", "candidate"], bundle: LoadedBundle) -> None:
        """Record that a bundle has taken on a role, unless another replica already recorded it."""
        name, leaves, digest = bundle.manifest.name, bundle.leaves, bundle.digest
        with (self._folder / HISTORY).open("a+", encoding="utf-8", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            lines = file.readlines()
            latest = {
                e.get("role"): e.get("digest")
                for e in map(_parse_line, lines)
                if e["model"] == name
            }
            if latest.get(role) == digest:
                return
            previous = latest.get("serving")
            previous_leaves = self._folder / BUNDLES / str(previous) / LEAVES
            changes = (
                provenance.changes(json.loads(previous_leaves.read_text()), leaves)
                if previous_leaves.exists()
                else []
            )
            entry = {
                "format": 1,
                "time": datetime.datetime.now(datetime.UTC).isoformat(),
                "model": name,
                "version": bundle.manifest.version,
                "role": role,
                "digest": digest,
                "previous": previous,
                "changes": changes,
            }
            missing_newline = "\n" if lines and not lines[-1].endswith("\n") else ""
            file.write(f"{missing_newline}{json.dumps(entry, ensure_ascii=False)}\n")


def _parse_line(line: str) -> dict[str, Any]:
    try:
        return {"model": None, **json.loads(line)}
    except (ValueError, TypeError):  # a crash left the line incomplete
        return {"model": None}
