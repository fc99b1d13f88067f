"""Getting a bundle to a replica whose machine has no copy: inside its arguments, or from a URI."""

import io
import logging
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

from shared_core.api.errors import BundleError
from shared_core.bundle import archive
from shared_core.bundle.folder import MANIFEST, BundlePath, Folder

log = logging.getLogger("laya_plugins")

MOST_BYTES = 128 * 1024 * 1024
"""Serve's controller keeps a deployment's arguments in each of its checkpoints."""


class BundleArchive(NamedTuple):
    """A bundle as a zip archive, which Ray hands to each replica through its object store."""

    archive: bytes


def is_uri(bundle: object) -> bool:
    return isinstance(bundle, str) and bool(re.match(r"[a-z][a-z0-9+]+://", bundle))


def sent(bundle: str, is_followed: bool) -> BundleArchive | str:
    """A path that is not here is left for the replica's own machine."""
    if is_uri(bundle) or not Path(bundle).exists():
        return bundle
    root = Folder(bundle).root
    if is_followed:
        return str(Path(bundle).absolute())
    if sum(path.stat().st_size for path in archive.files_of(root)) > MOST_BYTES:
        log.warning("%s is too large to send, so each node needs it there; or give a URI", root)
        return str(Path(bundle).absolute())
    archive.write(root, zipped := io.BytesIO())
    return BundleArchive(zipped.getvalue())


class UnpackedBundles:
    """One replica's copies, which go when it does."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="laya-bundles-")

    def folder(self, bundle: BundleArchive | BundlePath) -> BundlePath:
        if isinstance(bundle, BundleArchive):
            return self._unpack(io.BytesIO(bundle.archive))
        if not is_uri(bundle):
            return bundle
        import smart_open  # what Ray fetches a runtime environment with

        shown = re.sub(r"//[^/]*@|\?.*", lambda found: "//" * (found[0][0] == "/"), str(bundle))
        try:
            with smart_open.open(bundle, "rb") as source, tempfile.TemporaryFile() as file:
                shutil.copyfileobj(source, file)
                return self._unpack(file)
        except Exception as error:  # of any storage library, whose text may hold a signed URL
            cause = error if isinstance(error, BundleError | ImportError) else type(error).__name__
            raise BundleError(f"{shown} cannot be fetched as a zipped bundle: {cause}") from None

    def close(self) -> None:
        self._scratch.cleanup()

    def _unpack(self, file: IO[bytes]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder)  # which keeps every member inside
        manifests = [*folder.glob(MANIFEST)] or [*folder.glob(f"*/{MANIFEST}")]
        if len(manifests) != 1:
            raise BundleError(f"it must hold one {MANIFEST}, at its top or in one folder")
        return manifests[0].parent
