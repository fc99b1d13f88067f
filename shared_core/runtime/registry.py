"""Holds the serving bundle and the candidate. Each is fully loaded before it gets any record."""

import contextlib
import datetime
import logging
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.bundle.folder import MANIFEST, BundlePath
from shared_core.monitor.catalogue import Readings
from shared_core.pipeline.pipeline import Pipeline
from shared_core.runtime import metrics
from shared_core.runtime.folder_checks import check_safe_to_reload, holds_candidate
from shared_core.runtime.folder_watch import POLL_SECONDS, FolderWatch
from shared_core.runtime.lists.editor import ListEditor
from shared_core.runtime.loader import BundleLoader
from shared_core.runtime.rollouts.commands import Command, apply_command
from shared_core.runtime.rollouts.coordinator import RolloutCoordinator
from shared_core.runtime.rollouts.fleet import Fleet
from shared_core.runtime.rollouts.rollout import Rollout
from shared_core.system import forks
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

RECHECK_SECONDS = 2.0
SYNC_SECONDS = 0.2
CLOSE_WAIT_SECONDS = 3.0
"""How long `close` waits for a reload. One that hangs must not keep the trace from being sealed."""


class BundleRegistry:
    """Owns one runtime's bundle versions, and carries out reloads and rollouts."""

    def __init__(self, bundle: BundlePath, settings: Settings) -> None:
        self._settings = settings
        self._change_lock = threading.RLock()
        self._swap_lock = forks.work_lock()
        """Guards which bundles serve. Unlike `_change_lock`, it is not held during a load."""
        self._counts = Counter(reloads=0, refused_reloads=0)
        self._last_rollout_stats: dict[str, Any] | None = None
        self.last_refusal: dict[str, str] | None = None
        """The time and the error of the latest reload that was refused."""
        self._bundle_watch, self._candidate_watch = (
            self._new_watch(bundle),
            self._new_watch(settings.candidate),
        )
        self.current: Pipeline | None = None
        self.rollout: Rollout | None = None
        """It is kept after a promotion, with the old bundle, so that it can be rolled back."""
        self.active_rollout: Rollout | None = None
        """The rollout, if requests must pass through it."""
        self._coordinator = RolloutCoordinator(None, settings)
        self._sync_task = PeriodicTask("laya-rollout", self.sync, delay=SYNC_SECONDS)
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
        self._loader.restore_cache(first := self._load(bundle))
        self._serve(first)
        self._join_fleet(first.manifest.name)
        self._folder_contents = first.bundle.digest, first.bundle.statistics
        """Identifies the bundle in the folder. After a promotion, a different one is serving."""
        if self._candidate_watch:
            # Treated as a change to the folder, so that a broken candidate does not stop the start.
            self._load_change(self._candidate_watch)
        elif settings.candidate:
            try:
                self._set_candidate(self._load_candidate(settings.candidate))
            except BundleError as error:
                raise BundleError(f"the candidate, {settings.candidate}: {error.message}") from None
        self._poll_if_needed()
        # Even without a candidate, so that the other replicas wait for this one.
        if self._loader.redis:
            self.sync()
            self._sync_task.start()
        if settings.metrics and settings.recheck_share:
            self._recheck_task.start()

    def _join_fleet(self, bundle_name: str) -> None:
        if redis := self._loader.redis:
            self._coordinator.leave()
            self._coordinator = RolloutCoordinator(
                Fleet.in_redis(redis, bundle_name), self._settings
            )

    def reload(self, bundle: BundlePath) -> None:
        """Load a bundle and serve it. If that raises `BundleError`, the old one keeps serving."""
        with self._change_lock:
            watch = self._new_watch(bundle)
            try:
                self._swap(self._load(bundle))
            except BundleError as error:
                self._note_refusal(error)
                raise
            self._bundle_watch = watch

    def roll_out(self, candidate: BundlePath | None) -> None:
        """Start a rollout of `candidate`, or end the current rollout if it is None."""
        with self._change_lock:
            watch = self._new_watch(candidate)
            self._set_candidate(None if candidate is None else self._loader.load(candidate))
            self._candidate_watch = watch
            self._poll_if_needed()

    def control_rollout(self, command: Command, reason: str) -> None:
        """Apply an operator's command, for every replica. Raises as `apply_command` does."""
        with self._swap_lock:
            self._sync()
            apply_command(self._coordinator.fleet, command, reason)
            self._sync()

    def list_editor(self, pipeline: Pipeline, name: str) -> ListEditor:
        """Raises `InvalidInput` unless the pipeline has a live list of this name."""
        return ListEditor(
            self._loader.live_lists.get(pipeline.manifest.name), pipeline.policy, name
        )

    def expect_peers(self) -> None:
        """Declare that there are several replicas. Later reloads are checked for this too.

        Raises:
            BundleError: The serving bundle or the candidate cannot be served by several replicas.
        """
        self._loader.has_peers = True
        for pipeline in filter(
            None, (self.current, self.rollout.candidate if self.rollout else None)
        ):
            self._loader.check_replicable(pipeline)

    def close(self) -> None:
        """Stop the background tasks, save snapshots, and release the pipelines and resources."""
        self._poll_task.stop(timeout=0)
        self._recheck_task.stop(timeout=0)
        self._sync_task.stop(timeout=0)
        with contextlib.ExitStack() as locked:
            if self._change_lock.acquire(timeout=CLOSE_WAIT_SECONDS):
                locked.callback(self._change_lock.release)
            self._loader.save_snapshots(self.current, is_last=True)
            self._loader.restore_archive()
            with self._swap_lock:
                self._coordinator.leave()
                self.current = self.rollout = self.active_rollout = None
            self._bundle_watch = self._candidate_watch = None
            self._loader.close()

    def outage_check(self) -> Callable[[], bool]:
        """Return a test of whether Redis, or a model that now serves, is down at a later time."""
        rollout, redis = self.active_rollout, self._loader.redis
        pipelines = list(filter(None, [self.current, rollout.candidate if rollout else None]))
        return lambda: any(
            "up" not in pipeline.ladder.status.values()
            or (pipeline.windows and redis and not redis.is_up)
            for pipeline in pipelines
        )

    def redis_state(self) -> str | None:
        """Return "up" or "down", or None if there is no Redis."""
        return ("up" if redis.is_up else "down") if (redis := self._loader.redis) else None

    def stats(self) -> dict[str, Any]:
        """Return the reload counts, and the state of the current or the last rollout."""
        rollout = self.rollout
        return {**self._counts, "rollout": rollout.stats() if rollout else self._last_rollout_stats}

    def readings(self) -> Readings:
        """Return all the metrics, or nothing if they are off or the registry is closed."""
        current = self.current
        if current is None or not self._settings.metrics:
            return {}
        return (
            self._loader.readings(current)
            | metrics.of_rollout(self.stats()["rollout"])
            | {
                ("laya_reloads_total", "done"): self._counts["reloads"],
                ("laya_reloads_total", "refused"): self._counts["refused_reloads"],
            }
        )

    def recheck(self) -> float | None:
        """One background step: recheck sampled answers. Returns the pause, or None once closed."""
        if not (current := self.current):
            return None
        metrics.recheck(current)
        return RECHECK_SECONDS

    def poll(self) -> float | None:
        """One background step: follow the folders, compare samples, and save snapshots if due.

        Returns:
            The pause before the next step, or None if none is needed.
        """
        with self._change_lock:
            for watch in (self._bundle_watch, self._candidate_watch):
                if watch and watch.poll_for_change():
                    self._load_change(watch)
            if rollout := self.active_rollout:
                rollout.compare_samples()
                self.sync()
            self._loader.save_snapshots(self.current, is_last=False)
            return POLL_SECONDS if self._needs_polling() else None

    def sync(self) -> float:
        """One background step: follow the rollout's shared state. Returns the pause.

        It has a task of its own, because `poll` may spend seconds on a load or a slow model.
        """
        with self._swap_lock:
            self._sync()
        return SYNC_SECONDS if self.rollout else 5 * SYNC_SECONDS

    def _sync(self) -> None:
        if not self.current:
            return
        self._coordinator.sync(self.current, rollout := self.rollout)
        if not rollout:
            self.active_rollout = None
            return
        is_promoted = rollout.state == "promoted"
        if (serving := rollout.candidate if is_promoted else rollout.baseline) is not self.current:
            self._serve(serving)
        if rollout.state == "rolled back":
            self.rollout, self._last_rollout_stats = None, rollout.stats()
        self.active_rollout = None if is_promoted and not rollout.windows_differ else self.rollout

    def _load_change(self, watch: FolderWatch) -> None:
        """Load a watched folder that has changed. A failure is logged, and changes nothing."""
        try:
            if watch is self._candidate_watch:
                candidate = self._load_candidate(watch.folder)
                if watch.is_unchanged():
                    self._set_candidate(candidate)
            elif (new := self._load(watch.folder)) and watch.is_unchanged():
                if self.current:
                    check_safe_to_reload(self.current, new, watch.folder)
                if (new.bundle.digest, new.bundle.statistics) != self._folder_contents:
                    self._swap(new)
        except Exception as error:
            self._note_refusal(error)
            log.error(
                "the change to %s is refused, and serving continues as before: %s",
                watch.folder,
                error,
            )

    def _note_refusal(self, error: Exception) -> None:
        self._counts["refused_reloads"] += 1
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.last_refusal = {"time": now, "error": str(error)[:2000]}

    def _load_candidate(self, folder: BundlePath) -> Pipeline | None:
        """Load the candidate in a folder, or return None if it holds none for this bundle."""
        if self.current and holds_candidate(folder, self.current, self._settings.watch):
            return self._loader.load(folder)
        return None

    def _load(self, bundle: BundlePath) -> Pipeline:
        return self._loader.load(bundle, self.current.cache_state if self.current else None)

    def _serve(self, pipeline: Pipeline) -> None:
        self.current = pipeline
        self._loader.add_to_history("serving", pipeline)

    def _swap(self, new: Pipeline) -> None:
        """Serve a new bundle. A rollout restarts, because its results were against the old one."""
        self._loader.check_keeps_live_entries(new)
        with self._swap_lock:
            if self.current is None:
                return
            if new.manifest.name != self.current.manifest.name:
                self._join_fleet(new.manifest.name)
            rollout = self.rollout
            candidate = rollout.candidate if rollout and rollout.state != "promoted" else None
            self.rollout = self.active_rollout = self._last_rollout_stats = None
            self._serve(new)
        self._folder_contents = new.bundle.digest, new.bundle.statistics
        self._counts["reloads"] += 1
        log.warning("%s: now serving version %s", new.manifest.name, new.manifest.version)
        try:
            self._set_candidate(candidate)
        except BundleError as error:
            log.error("%s: the candidate is dropped: %s", new.manifest.name, error)

    def _set_candidate(self, candidate: Pipeline | None) -> None:
        with self._swap_lock:
            current, previous = self.current, self.rollout
            is_promoted = previous is not None and previous.state == "promoted"
            if current and candidate and candidate.bundle.digest != current.bundle.digest:
                self.rollout = Rollout(current, candidate, self._settings)
                self._loader.add_to_history("candidate", candidate)
            elif candidate and is_promoted:  # it is the one that was promoted
                return
            else:
                self.rollout = None
            if previous and is_promoted:
                self._last_rollout_stats = previous.stats()
            self._coordinator.forget_unless_shared()
            self._sync()  # so that a replica which joins answers at the current step from the start

    def _new_watch(self, bundle: BundlePath | None) -> FolderWatch | None:
        if not (self._settings.watch and bundle):
            return None
        path = Path(bundle).expanduser().absolute()  # not resolved, as a link's target may change
        return FolderWatch(path.parent if path.name == MANIFEST else path)

    def _needs_polling(self) -> bool:
        watches = self._bundle_watch or self._candidate_watch
        saves_snapshots = self.current and self._settings.snapshot_dir
        return bool(self.active_rollout or watches or saves_snapshots)

    def _poll_if_needed(self) -> None:
        if self._needs_polling():
            self._poll_task.start()

    def _reset_in_child(self) -> None:
        """If the parent was in the middle of a reload, the child reads the folders again."""
        was_locked = not self._change_lock.acquire(blocking=False)
        self._change_lock = threading.RLock()
        for watch in (self._bundle_watch, self._candidate_watch):
            if watch and was_locked:
                watch.invalidate()
