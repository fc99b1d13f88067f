"""Which bundle serves, and which is being tried. Each is loaded whole before it takes a record."""

import logging
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.bundle.folder import MANIFEST, BundlePath, Folder
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.monitor.catalogue import Readings
from shared_core.pipeline.pipeline import Pipeline
from shared_core.runtime import metrics
from shared_core.runtime.folder_watch import POLL_SECONDS, FolderWatch
from shared_core.runtime.loader import BundleLoader
from shared_core.runtime.rollout import Rollout
from shared_core.system import forks
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

RECHECK_SECONDS = 2.0


class BundleRegistry:
    def __init__(self, bundle: BundlePath, settings: Settings) -> None:
        self._settings = settings
        self._changing = threading.RLock()
        self._counts = Counter(reloads=0, refused_reloads=0)
        self._ended: dict[str, Any] | None = None
        self._bundle_watch, self._candidate_watch = (
            self._watch(bundle),
            self._watch(settings.candidate),
        )
        self.current: Pipeline | None = None
        self.rollout: Rollout | None = None
        self._loader = BundleLoader(settings)
        self._poll_task = PeriodicTask("laya-watch", self.poll, delay=POLL_SECONDS)
        self._recheck_task = PeriodicTask("laya-rechecks", self.recheck, delay=RECHECK_SECONDS)
        forks.reset_in_child(self._reset_in_child)
        try:
            self._start(bundle)
        except BaseException:
            self.close()
            raise

    def _start(self, bundle: BundlePath) -> None:
        settings = self._settings
        self._loader.restore(first := self._load(bundle))
        self._serve(first)
        self._in_folder = first.bundle.digest, first.bundle.statistics
        """What its folder held. After a promotion, that is not what serves."""
        if self._candidate_watch:  # as if it had just come, so that a broken one stops nothing
            self._follow(self._candidate_watch)
        elif settings.candidate:
            try:
                self._try(self._candidate_in(settings.candidate))
            except BundleError as error:
                raise BundleError(f"the candidate, {settings.candidate}: {error.message}") from None
        self._poll_if_needed()
        if settings.metrics and settings.recheck_share:
            self._recheck_task.start()

    def reload(self, bundle: BundlePath) -> None:
        with self._changing:
            watch = self._watch(bundle)
            try:
                self._swap(self._load(bundle))
            except BundleError:
                self._counts["refused_reloads"] += 1
                raise
            self._bundle_watch = watch

    def roll_out(self, candidate: BundlePath | None) -> None:
        with self._changing:
            watch = self._watch(candidate)
            self._try(None if candidate is None else self._loader.load(candidate))
            self._candidate_watch = watch
            self._poll_if_needed()

    def expect_peers(self) -> None:
        """Raises if the bundle cannot be served by several replicas, as will each reload."""
        self._loader.has_peers = True
        for pipeline in filter(
            None, (self.current, self.rollout.candidate if self.rollout else None)
        ):
            self._loader.check(pipeline)

    def close(self) -> None:
        self._poll_task.stop(timeout=0)
        self._recheck_task.stop(timeout=0)
        with self._changing:
            self._loader.save(self.current, if_due=False)
            self.current = self.rollout = self._bundle_watch = self._candidate_watch = None
            self._loader.close()

    def stats(self) -> dict[str, Any]:
        rollout = self.rollout
        return {**self._counts, "rollout": rollout.stats() if rollout else self._ended}

    def readings(self) -> Readings:
        current = self.current
        if current is None or not self._settings.metrics:
            return {}
        return self._loader.readings(current) | {
            ("laya_reloads_total", "done"): self._counts["reloads"],
            ("laya_reloads_total", "refused"): self._counts["refused_reloads"],
        }

    def recheck(self) -> float | None:
        """One background step: recheck sampled answers. Returns the pause, or None once closed."""
        if not (current := self.current):
            return None
        metrics.recheck(current)
        return RECHECK_SECONDS

    def poll(self) -> float | None:
        """One background step: follow the folders, advance a rollout, and save the cache if due.

        Returns:
            The pause before the next step, or None if none is needed.
        """
        with self._changing:
            for watch in (self._bundle_watch, self._candidate_watch):
                if watch and watch.has_news():
                    self._follow(watch)
            if rollout := self.rollout:
                rollout.advance()
                if rollout.state in ("promoted", "rolled back"):
                    if rollout.share:
                        self._serve(rollout.candidate)
                    self.rollout, self._ended = None, rollout.stats()
            self._loader.save(self.current, if_due=True)
            return POLL_SECONDS if self._needs_polling() else None

    def _follow(self, watch: FolderWatch) -> None:
        try:
            if watch is self._candidate_watch:
                candidate = self._candidate_in(watch.folder)
                if watch.is_unchanged():
                    self._try(candidate)
            elif (new := self._load(watch.folder)) and watch.is_unchanged():
                self._check_is_whole(new, watch.folder)
                if (new.bundle.digest, new.bundle.statistics) != self._in_folder:
                    self._swap(new)
        except Exception as error:
            self._counts["refused_reloads"] += 1
            log.error("%s has changed and is refused, so nothing else has: %s", watch.folder, error)

    def _candidate_in(self, folder: BundlePath) -> Pipeline | None:
        """A watched folder may be empty for now, and a server's bundles all share the setting."""
        if not self.current or (self._settings.watch and not Path(folder, MANIFEST).exists()):
            return None
        own, name = self.current.manifest.name, read_manifest(Folder(folder)).name
        if name != own:
            log.warning("%s: the candidate is named %r, so it is not tried here", own, name)
        return self._loader.load(folder) if name == own else None

    def _check_is_whole(self, new: Pipeline, folder: Path) -> None:
        """Against mistakes that load, where nobody has asked for this very change."""
        old = self.current.manifest if self.current else new.manifest
        if new.manifest.name != old.name:
            raise BundleError(f"it is no longer named {old.name!r}; restart to change the name")
        had_rules = self.current and any(rule.name for rule in self.current.policy.rules)
        rules = new.manifest.rules
        if had_rules and not (rules and Folder(folder).text(rules.path).strip()):
            raise BundleError("its rules are gone; if that is meant, leave a comment in their file")

    def _load(self, bundle: BundlePath) -> Pipeline:
        return self._loader.load(bundle, self.current.cache_state if self.current else None)

    def _serve(self, pipeline: Pipeline) -> None:
        self.current = pipeline
        self._loader.note("serving", pipeline)

    def _swap(self, new: Pipeline) -> None:
        """A trial starts again, since its evidence is about the bundle before."""
        if self.current is None:
            return
        candidate = self.rollout.candidate if self.rollout else None
        self._in_folder, self.rollout, self._ended = (
            (new.bundle.digest, new.bundle.statistics),
            None,
            None,
        )
        self._serve(new)
        self._counts["reloads"] += 1
        log.warning("%s: now serving version %s", new.manifest.name, new.manifest.version)
        try:
            self._try(candidate)
        except BundleError as error:
            log.error("%s: the candidate is dropped: %s", new.manifest.name, error)

    def _try(self, candidate: Pipeline | None) -> None:
        if self.current and candidate and candidate.bundle.digest != self.current.bundle.digest:
            self.rollout = Rollout(self.current, candidate, self._settings)
            self._loader.note("candidate", candidate)
        else:
            self.rollout = None

    def _watch(self, bundle: BundlePath | None) -> FolderWatch | None:
        if not (self._settings.watch and bundle):
            return None
        path = Path(bundle).expanduser().absolute()  # not resolved: a link may be pointed elsewhere
        return FolderWatch(path.parent if path.name == MANIFEST else path)

    def _needs_polling(self) -> bool:
        saves = self.current and self._settings.snapshot_dir
        return bool(self.rollout or self._bundle_watch or self._candidate_watch or saves)

    def _poll_if_needed(self) -> None:
        if self._needs_polling():
            self._poll_task.start()

    def _reset_in_child(self) -> None:
        """If the parent was in the middle of a reload, the child reads the folders again."""
        was_changing = not self._changing.acquire(blocking=False)
        self._changing = threading.RLock()
        for watch in (self._bundle_watch, self._candidate_watch):
            if watch and was_changing:
                watch.forget()
