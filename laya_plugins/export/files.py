"""Writing folders whole or not at all."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from laya_plugins.errors import UsageError


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes `target` in one step. Nothing is overwritten."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} exists already; name a new folder")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".laya-", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        yield draft
        draft.rename(target)


def copy_bundle(bundle: Path, target: Path) -> None:
    if target.resolve().is_relative_to(bundle.resolve()):
        raise UsageError(f"cannot export into the bundle itself; name a folder outside {bundle}")
    shutil.copytree(bundle, target, ignore=shutil.ignore_patterns(".git", "..*"))
