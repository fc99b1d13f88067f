"""Saving the exact cache to disk, so that a replica starts warm.

A snapshot is a NumPy archive that contains no pickles.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.rungs import RUNG_CODES
from shared_core.stages.cache.exact import Contents, ExactCache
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
        self._saved_state: object = None

    def restore(self, name: str, cache: ExactCache) -> None:
        """Load a bundle's snapshot into `cache`, if it has one. An unusable file is renamed."""
        if not (path := self._path(name)).exists():
            return
        try:
            cache.restore(_read(path, cache))
        except archives.UNREADABLE as error:
            log.warning("%s: the cache starts empty, and %s is set aside: %s", name, path, error)
            archives.set_aside(path)

    def take_turn(self) -> bool:
        """Return whether the interval between snapshots has passed, and if so start the next."""
        if is_due := self._clock() - self._saved_at >= self._interval_seconds:
            self._saved_at = self._clock()
        return is_due

    def save(self, name: str, cache: ExactCache) -> None:
        """Write a snapshot, unless the cache has stored nothing new. A failure is only logged.

        Skipping the write keeps an idle replica from overwriting the snapshot of a busy one.
        """
        state = id(cache), cache.stats()["misses"]
        if state == self._saved_state or not state[1]:
            return
        try:
            contents = cache.contents()._asdict()
            archives.write(self._path(name), format=FORMAT, key=cache.key, **contents)
            self._saved_state = state
        except OSError as error:
            log.error("%s: its cache could not be saved in %s: %s", name, self._folder, error)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npz"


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
