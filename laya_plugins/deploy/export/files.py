"""Writing folders whole or not at all."""

import contextlib
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from laya_plugins.errors import UsageError
from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import MANIFEST, NOT_COPIED, Manifest

log = logging.getLogger("laya_plugins")


@contextlib.contextmanager
def new_folder(target: Path, replace_bundle: bool = False) -> Iterator[Path]:
    """A folder to fill, which then becomes `target` in one step. Nothing is overwritten unasked."""
    taken = target.exists() and (not target.is_dir() or any(target.iterdir()))
    if taken and not (replace_bundle and (target / MANIFEST).is_file()):
        remedy = ", or add --overwrite" if (target / MANIFEST).is_file() else ""
        raise UsageError(f"{target} exists already; name a new folder{remedy}")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".laya-", dir=target.parent) as scratch:
        draft, old = Path(scratch, "draft"), Path(scratch, "old")
        draft.mkdir()
        yield draft
        try:
            if taken:
                target.rename(old)
            draft.rename(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise


def python_models(manifest: Manifest, settings: Settings | None = None) -> str:
    """For a Python model: the setting `model` that its deployment needs, quoted. Or else ""."""
    if manifest.model.path is not None:
        return ""
    factories = ",".join((settings or Settings.resolve()).model or ())
    log.warning(
        "the export holds the model's files and not its code; install %s with it", factories
    )
    return json.dumps(factories)


def copy_bundle(bundle: Path, target: Path) -> None:
    if target.resolve().is_relative_to(bundle.resolve()):
        raise UsageError(f"cannot export into the bundle itself; name a folder outside {bundle}")
    shutil.copytree(bundle, target, ignore=NOT_COPIED, dirs_exist_ok=True)
