"""Loading the bundles that one runtime serves, with the resources that they share."""

import logging
import weakref
from functools import partial
from pathlib import Path
from typing import Literal

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.audit import writer
from shared_core.audit.sensitive import sensitive_names
from shared_core.bundle.folder import BundlePath, Folder
from shared_core.monitor.catalogue import Readings
from shared_core.pipeline.builder import build_pipeline
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.resources import SharedResources
from shared_core.runtime.folder_watch import listing
from shared_core.runtime.history import Archive
from shared_core.runtime.lists.live_lists import LiveLists
from shared_core.runtime.metrics import RuntimeMetrics
from shared_core.stages.cache.factory import CacheState
from shared_core.stages.cache.snapshots import Snapshots
from shared_core.stages.windows.memory_store import MemoryStore
from shared_core.stages.windows.redis_store import RedisStore
from shared_core.stages.windows.snapshots import WindowSnapshots
from shared_core.system import cpus
from shared_core.system.logs import apply_log_settings
from shared_core.system.memory import release_freed_memory
from shared_core.system.redis_connection import RedisConnection

log = logging.getLogger("laya_plugins")


def _has_listing(folder: Path, expected: object) -> bool:
    return listing(folder) == expected


class BundleLoader:
    """Builds pipelines, and owns what outlives a reload: trace, Redis, snapshots and metrics."""

    def __init__(self, settings: Settings) -> None:
        apply_log_settings(settings)
        if settings.pin_cores:
            cpus.pin(settings)
        self._settings = settings
        self._metrics = RuntimeMetrics()
        self.has_peers = settings.replicas > 1
        folder = settings.snapshot_dir
        self._snapshots = Snapshots(Path(folder), settings.snapshot_seconds) if folder else None
        self.redis = RedisConnection(settings) if settings.redis_url else None
        self._redis_store = RedisStore(self.redis, settings) if self.redis else None
        self._memory_store = MemoryStore(settings.max_window_events)
        self._window_snapshots: WindowSnapshots | None = None
        self.live_lists: dict[str, LiveLists] = {}
        """By the bundle's name, which a reload can change."""
        self._trace = writer.acquire(settings) if settings.trace_dir else None
        self._archive = Archive(self._trace.folder) if self._trace else None
        self._archived: weakref.WeakKeyDictionary[Pipeline, object] = weakref.WeakKeyDictionary()
        """Each live pipeline in the archive, with the listing of its folder when it was loaded."""
        if self._trace:
            self._trace.call_after_syncs(self.restore_archive)
        store = self._redis_store or self._memory_store
        self._resources = SharedResources(
            settings, store, self._trace, self.redis, checks_record_times=True
        )

    def load(self, bundle: BundlePath, previous_cache: CacheState | None = None) -> Pipeline:
        """Build a bundle's pipeline and, if there is a trace, archive the bundle.

        Raises:
            BundleError: The bundle is invalid, or cannot be archived exactly as it was read.
        """
        root = Folder(bundle).root
        before = listing(root) if self._archive else None
        pipeline = build_pipeline(root, self._resources, previous_cache=previous_cache)
        self.check_replicable(pipeline)
        if self._archive:
            try:
                self._archive.store(pipeline.bundle, partial(_has_listing, root, before))
            except OSError as error:
                raise BundleError(
                    f"setting trace_dir: cannot archive the bundle: {error}"
                ) from None
            self._archived[pipeline] = before
        exports_cache = self._snapshots or (self.redis and self._settings.share_cache)
        if exports_cache and pipeline.cache_state and not pipeline.bundle.is_pinned:
            name = pipeline.manifest.name
            log.warning(
                "%s: its cache is neither saved nor shared; give the model a fingerprint", name
            )
        self._restore_windows(pipeline)
        self._attach_live_lists(pipeline)
        self._metrics.add(pipeline)
        release_freed_memory()
        return pipeline

    def check_replicable(self, pipeline: Pipeline) -> None:
        """Raise `BundleError` if several replicas would count windows without Redis."""
        if pipeline.windows and self.has_peers and not self.redis:
            raise BundleError(
                f"{pipeline.manifest.name} has windowed features, and each of several replicas "
                "would count only its own records; set redis_url, or serve one replica"
            )

    def check_keeps_live_entries(self, new: Pipeline) -> None:
        """Raise `BundleError` if a bundle reads a list's file and would ignore its live entries."""
        lists = self.live_lists.get(new.manifest.name)
        for name in new.policy.lists.entries.keys() - new.manifest.live_lists:
            if lists and lists.entries.get(name):
                raise BundleError(
                    f"@{name} has live entries, which this bundle would ignore; add it to "
                    "live_lists, or remove the entries first"
                )

    def _attach_live_lists(self, pipeline: Pipeline) -> None:
        if pipeline.live:
            if (name := pipeline.manifest.name) not in self.live_lists:
                self.live_lists[name] = LiveLists(name, self.redis, self._trace)
            self.live_lists[name].attach(pipeline.live, sensitive_names(pipeline.manifest))

    def _restore_windows(self, pipeline: Pipeline) -> None:
        """Fill the memory store from its snapshot, when the first bundle with windows is loaded."""
        folder = None if self.redis or self._window_snapshots else self._settings.snapshot_dir
        if folder and pipeline.windows:
            name, store = pipeline.manifest.name, self._memory_store
            self._window_snapshots = WindowSnapshots(Path(folder), name, store)
            for reader in pipeline.windows.readers:
                store.prepare(reader.group)

    def restore_cache(self, pipeline: Pipeline) -> None:
        """Fill the pipeline's cache from its snapshot, if it has one."""
        if self._snapshots and pipeline.cache_state and pipeline.bundle.is_pinned:
            self._snapshots.restore(pipeline.manifest.name, pipeline.cache_state)

    def save_snapshots(self, pipeline: Pipeline | None, is_last: bool) -> None:
        """Save the cache and the windows, if this is the last time or the interval has passed."""
        if not (self._snapshots and pipeline and (is_last or self._snapshots.take_turn())):
            return
        # A cache key is a hash that anyone can test guesses against, and that cannot be erased.
        # A student's examples give away more: the words of each text.
        inputs = {feature.name for feature in pipeline.manifest.model_features}
        is_sensitive = inputs & sensitive_names(pipeline.manifest)
        is_erasable = is_sensitive and self._settings.trace_encryption_key
        if (state := pipeline.cache_state) and pipeline.bundle.is_pinned and not is_erasable:
            saved = state._replace(student=None) if is_sensitive else state
            self._snapshots.save(pipeline.manifest.name, saved)
        if self._window_snapshots:
            self._window_snapshots.save(is_last)

    def readings(self, current: Pipeline) -> Readings:
        """Return the metrics of the pipelines, the window store and Redis."""
        readings = self._metrics.read(current) | {
            ("laya_window_evictions_total",): self._memory_store.evictions
        }
        for name in current.live.slots.lists if current.live else ():
            entries = self.live_lists[current.manifest.name].entries[name]
            readings["laya_live_list_entries", name] = len(entries)
        if self.redis and (store := self._redis_store):
            readings["laya_redis_up",] = int(self.redis.is_up)
            readings["laya_redis_failures_total",] = self.redis.failures
            readings["laya_redis_rollbacks_total",] = store.rollbacks
            readings["laya_window_backlog_events",] = len(store.backlog)
            readings["laya_window_dropped_events_total",] = store.dropped_events
        return readings

    def add_to_history(self, role: Literal["serving", "candidate"], pipeline: Pipeline) -> None:
        """Add a bundle to the archive's history. A failure is logged, and is not raised."""
        try:
            if self._archive:
                self._archive.add_to_history(role, pipeline.bundle)
        except (OSError, ValueError) as error:
            log.error("the bundle history in trace_dir cannot be written: %s", error)

    def restore_archive(self) -> None:
        """Archive the live bundles again, if the trace's folder has been deleted or emptied."""
        for reference in self._archived.keyrefs():
            if self._archive and (pipeline := reference()):
                is_unchanged = partial(_has_listing, pipeline.bundle.root, self._archived[pipeline])
                try:
                    self._archive.store(pipeline.bundle, is_unchanged)
                except (OSError, BundleError) as error:
                    self._archived.pop(pipeline, None)
                    log.error("a bundle is gone from trace_dir, and cannot be restored: %s", error)

    def close(self) -> None:
        """Release the trace writer and the connection to Redis."""
        for lists in self.live_lists.values():
            lists.close()
        trace, self._trace = self._trace, None
        if trace:
            writer.release(trace)
        if self.redis and self._redis_store:
            self._redis_store.close()
            self.redis.close()
