"""Helpers for writing bundles and exports, so that a failure leaves no partial folder."""

import contextlib
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from string import Template

from laya_plugins.errors import UsageError
from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import MANIFEST, NOT_COPIED, Manifest

log = logging.getLogger("laya_plugins")


def check_free(target: Path, replace_bundle: bool) -> bool:
    """Raise as `new_folder` does, and otherwise return whether there is a bundle to replace."""
    is_occupied = target.exists() and (not target.is_dir() or any(target.iterdir()))
    if is_occupied and not (replace_bundle and (target / MANIFEST).is_file()):
        hint = ", or add --overwrite" if (target / MANIFEST).is_file() else ""
        raise UsageError(f"{target} exists already; name a new folder{hint}")
    return is_occupied


@contextlib.contextmanager
def new_folder(target: Path, replace_bundle: bool = False) -> Iterator[Path]:
    """Yield a temporary folder to fill, and rename it to `target` if the block succeeds.

    Raises:
        UsageError: `target` exists and is not an empty folder. With `replace_bundle`, an existing
            bundle is replaced instead.
    """
    is_occupied, target = check_free(target, replace_bundle), target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".laya-", dir=target.parent) as scratch:
        draft, backup = Path(scratch, "draft"), Path(scratch, "old")
        draft.mkdir()
        yield draft
        try:
            if is_occupied:
                target.rename(backup)
            draft.rename(target)
        except BaseException:
            if backup.exists() and not target.exists():
                backup.rename(target)
            raise


def model_setting(manifest: Manifest, settings: Settings | None = None) -> str:
    """Return the `model` setting that a Python model's deployment needs, as a quoted string.

    For any other model, return "".
    """
    if manifest.model.path is not None:
        return ""
    factories = ",".join((settings or Settings.resolve()).model or ())
    log.warning(
        "the export has the model's files but not its code; install %s on the server too", factories
    )
    return json.dumps(factories)


def copy_bundle(bundle: Path, target: Path) -> None:
    """Copy a bundle's files to `target`, which must be outside the bundle."""
    if target.resolve().is_relative_to(bundle.resolve()):
        raise UsageError(f"cannot export into the bundle itself; name a folder outside {bundle}")
    shutil.copytree(bundle, target, ignore=NOT_COPIED, dirs_exist_ok=True)


def render(name: str, values: Mapping[str, object]) -> str:
    """Fill in one of the files in `templates/`."""
    template = resources.files("laya_plugins.deploy.export") / "templates" / name
    return Template(template.read_text()).substitute(values)
