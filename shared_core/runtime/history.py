"""Beside a trace: each bundle that served, under its digest, and a history of what changed."""

import datetime
import fcntl
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from shared_core.api.errors import BundleError
from shared_core.bundle import provenance
from shared_core.pipeline.pipeline import LoadedBundle

BUNDLES = "bundles"
HISTORY = "history.jsonl"
LEAVES = ".provenance.json"


class Archive:
    """Any number of processes may share one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, bundle: LoadedBundle, is_as_read: Callable[[], bool]) -> None:
        if self._folder.resolve().is_relative_to(bundle.root):
            raise BundleError("setting trace_dir: it is inside the bundle; name a folder outside")
        if (target := self._folder / BUNDLES / bundle.digest).is_dir():
            return
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as scratch:
            draft = Path(scratch, "bundle")
            for name in bundle.files:  # and nothing else that may lie there, such as data
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(bundle.root / name, draft / name)
            (draft / LEAVES).write_text(json.dumps(bundle.leaves))
            if not is_as_read():
                raise BundleError(f"{bundle.root} changed as it was being loaded; try again")
            try:
                draft.rename(target)
            except OSError:
                if not target.is_dir():  # else another replica was first
                    raise

    def note(self, role: Literal["serving", "candidate"], bundle: LoadedBundle) -> None:
        """Add to the history, unless another replica has."""
        name, leaves, digest = bundle.manifest.name, bundle.leaves, bundle.digest
        with (self._folder / HISTORY).open("a+", encoding="utf-8", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            lines = file.readlines()
            latest = {
                e.get("role"): e.get("digest") for e in map(_read, lines) if e["model"] == name
            }
            if latest.get(role) == digest:
                return
            previous = latest.get("serving")
            old = self._folder / BUNDLES / str(previous) / LEAVES
            changes = (
                provenance.changes(json.loads(old.read_text()), leaves) if old.exists() else []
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
            torn = "\n" if lines and not lines[-1].endswith("\n") else ""
            file.write(f"{torn}{json.dumps(entry, ensure_ascii=False)}\n")


def _read(line: str) -> dict[str, Any]:
    try:
        return {"model": None, **json.loads(line)}
    except (ValueError, TypeError):  # torn by a crash
        return {"model": None}
