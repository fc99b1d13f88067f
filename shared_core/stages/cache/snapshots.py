"""Saving the exact cache, and any student, to disk, so that a replica starts warm.

A snapshot is a NumPy archive that contains no pickles.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.rungs import RUNG_CODES
from shared_core.stages.cache.exact import Contents, ExactCache
from shared_core.stages.cache.factory import CacheState
from shared_core.system import archives, drafts

log = logging.getLogger("laya_plugins")

FORMAT = 1


class Snapshots:
    """A folder with one snapshot per bundle name. If replicas share it, the last write wins."""

    def __init__(
        self, folder: Path, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BundleError(
                f"setting snapshot_dir: cannot make {folder} ({error.strerror}); "
                "choose a folder that can be created"
            ) from None
        drafts.remove_abandoned(folder)
        self._folder, self._interval_seconds, self._clock = folder, seconds, clock
        self._saved_at = clock()
        self._saved_progress: object = None

    def restore(self, name: str, state: CacheState) -> None:
        """Load a bundle's snapshots into `state`, if it has any. An unusable file is renamed."""
        cache, student = state.exact, state.student
        with _setting_aside(path := self._path(name), f"{name}: the cache starts empty"):
            if path.exists():
                cache.restore(_read(path, cache))
        with _setting_aside(path := self._student_path(name), f"{name}: the student starts anew"):
            if student and path.exists():
                from shared_core.stages.cache.learned import storage  # slow to load

                student.replace(storage.read(path, student, cache.key))

    def take_turn(self) -> bool:
        """Return whether the interval between snapshots has passed, and if so start the next."""
        if is_due := self._clock() - self._saved_at >= self._interval_seconds:
            self._saved_at = self._clock()
        return is_due

    def save(self, name: str, state: CacheState) -> None:
        """Write a snapshot, unless the cache has stored nothing new. A failure is only logged.

        Skipping the write keeps an idle replica from overwriting the snapshot of a busy one.
        """
        cache, student = state.exact, state.student
        progress = id(cache), cache.stats()["misses"]
        if progress == self._saved_progress or not progress[1]:
            return
        try:
            contents = cache.contents()._asdict()
            archives.write(self._path(name), format=FORMAT, key=cache.key, **contents)
            if student:
                from shared_core.stages.cache.learned import storage

                storage.write(self._student_path(name), student, cache.key)
            self._saved_progress = progress
        except OSError as error:
            log.error("%s: its cache could not be saved in %s: %s", name, self._folder, error)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npz"

    def _student_path(self, name: str) -> Path:
        return self._folder / f"{name}.student.npz"


@contextlib.contextmanager
def _setting_aside(path: Path, consequence: str) -> Iterator[None]:
    try:
        yield
    except archives.UNREADABLE as error:
        log.warning("%s, and %s is set aside: %s", consequence, path, error)
        archives.set_aside(path)


def _read(path: Path, cache: ExactCache) -> Contents:
    with archives.read(path, FORMAT) as archive:
        if archive["key"].item() != cache.key:
            raise ValueError("it was saved by another model or version")
        contents = Contents(*(archive[name] for name in Contents._fields))
    count, width = len(contents.keys), cache.scores.shape[1]
    if [part.shape for part in contents] != [(count, 2), (count, width), *[(count,)] * 3]:
        raise ValueError("its arrays have inconsistent shapes")
    if (
        not np.isfinite(contents.scores).all()
        or not np.isin(contents.rungs, list(RUNG_CODES.values())).all()
    ):
        raise ValueError("it contains non-finite scores or unknown rungs")
    return contents
