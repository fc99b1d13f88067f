"""The exact cache on disk, so that a replica starts warm. It is a NumPy archive with no pickle."""

import logging
import os
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.rungs import RUNG_CODES
from shared_core.stages.cache.exact import Contents, ExactCache

log = logging.getLogger("laya_plugins")

FORMAT = 1

_UNREADABLE = (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, RuntimeError)


class Snapshots:
    """Replicas that share a folder write one file for each bundle's name, and the last one wins."""

    def __init__(
        self, folder: Path, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BundleError(
                f"setting snapshot_dir: cannot make {folder} ({error.strerror}); name another"
            ) from None
        self._folder, self._seconds, self._clock = folder, seconds, clock
        self._saved_at = clock()
        self._saved: object = None

    def restore(self, name: str, cache: ExactCache) -> None:
        if not (path := self._path(name)).exists():
            return
        try:
            cache.restore(_read(path, cache))
        except (*_UNREADABLE, zipfile.BadZipFile, zlib.error) as error:
            aside = path.with_name(f"{path.name}.set-aside")
            log.warning("%s: the cache starts empty, and %s is set aside: %s", name, path, error)
            try:
                path.replace(aside)
            except OSError as cause:
                log.warning("%s could not be moved: %s", path, cause.strerror)

    def is_due(self) -> bool:
        return self._clock() - self._saved_at >= self._seconds

    def save(self, name: str, cache: ExactCache) -> None:
        """Unless it has learned nothing: an idle replica must not undo a busy one's."""
        self._saved_at, state = self._clock(), (id(cache), cache.stats()["misses"])
        if state == self._saved or not state[1]:
            return
        try:
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._folder) as scratch:
                with (draft := Path(scratch, "cache")).open("wb") as file:
                    np.savez(file, format=FORMAT, key=cache.key, **cache.contents()._asdict())
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path(name))
            self._saved = state
        except OSError as error:
            log.error("%s: its cache could not be saved in %s: %s", name, self._folder, error)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npz"


def _read(path: Path, cache: ExactCache) -> Contents:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a whole snapshot")
    with np.load(path, allow_pickle=False) as archive:
        if archive["format"].item() != FORMAT:
            raise ValueError(f"its format is {archive['format']}, and this release reads {FORMAT}")
        if archive["key"].item() != cache.key:
            raise ValueError("it is of another model or version")
        own = Contents(*(archive[name] for name in Contents._fields))
    count, width = len(own.keys), cache.scores.shape[1]
    if [part.shape for part in own] != [(count, 2), (count, width), *[(count,)] * 3]:
        raise ValueError("its arrays do not fit each other")
    if not np.isfinite(own.scores).all() or not np.isin(own.rungs, list(RUNG_CODES.values())).all():
        raise ValueError("it holds what no model gave")
    return own
