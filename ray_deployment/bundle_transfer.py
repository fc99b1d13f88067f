"""Gets a bundle to a replica whose node has no copy: in the replica's arguments, or from a URI."""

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

MAX_TRANSFER_BYTES = 128 * 1024 * 1024
"""Larger bundles are passed by path, because Serve's controller stores a deployment's arguments
in every checkpoint."""


class BundleArchive(NamedTuple):
    """A bundle as a zip archive, which Ray hands to each replica through its object store."""

    archive: bytes


def is_uri(bundle: object) -> bool:
    return isinstance(bundle, str) and bool(re.match(r"[a-z][a-z0-9+]+://", bundle))


def for_transfer(bundle: str, is_watched: bool) -> BundleArchive | str:
    """Return what to pass to the replicas: the bundle as an archive, or else its location.

    A URI, or a path that does not exist on this machine, is returned unchanged for the replica to
    resolve. A bundle that is watched for changes, or is too large, is passed as an absolute path.
    """
    if is_uri(bundle) or not Path(bundle).exists():
        return bundle
    root = Folder(bundle).root
    if is_watched:
        return str(Path(bundle).absolute())
    if sum(path.stat().st_size for path in archive.files_of(root)) > MAX_TRANSFER_BYTES:
        log.warning(
            "%s is too large to send; copy it to that path on each node, or use a URI", root
        )
        return str(Path(bundle).absolute())
    archive.write(root, zipped := io.BytesIO())
    return BundleArchive(zipped.getvalue())


class UnpackedBundles:
    """One replica's temporary copies of bundles, which `close` deletes."""

    def __init__(self) -> None:
        self._temp_dir = tempfile.TemporaryDirectory(prefix="laya-bundles-")

    def folder(self, bundle: BundleArchive | BundlePath) -> BundlePath:
        """Return a local folder for the bundle, downloading and unzipping it if necessary."""
        if isinstance(bundle, BundleArchive):
            return self._unpack(io.BytesIO(bundle.archive))
        if not is_uri(bundle):
            return bundle
        import smart_open  # the library that Ray itself uses to download runtime environments

        redacted_uri = re.sub(
            r"//[^/]*@|\?.*", lambda match: "//" * (match[0][0] == "/"), str(bundle)
        )
        try:
            with smart_open.open(bundle, "rb") as source, tempfile.TemporaryFile() as file:
                shutil.copyfileobj(source, file)
                return self._unpack(file)
        except Exception as error:  # a storage library's message could leak a signed URL
            cause = error if isinstance(error, BundleError | ImportError) else type(error).__name__
            raise BundleError(
                f"{redacted_uri} cannot be fetched as a zipped bundle: {cause}"
            ) from None

    def close(self) -> None:
        self._temp_dir.cleanup()

    def _unpack(self, file: IO[bytes]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._temp_dir.name))
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder)  # zipfile never extracts outside the folder
        manifests = [*folder.glob(MANIFEST)] or [*folder.glob(f"*/{MANIFEST}")]
        if len(manifests) != 1:
            raise BundleError(f"the archive needs one {MANIFEST}, at its root or one folder down")
        return manifests[0].parent
