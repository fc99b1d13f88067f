"""Building the cache that a manifest's `[cache]` section describes."""

import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.bundle.manifest import CacheSection
from shared_core.stages.cache import exact
from shared_core.stages.cache.base import Cache, CacheSpec, NoCache
from shared_core.stages.cache.bypass import PERIOD_ROWS, Bypass
from shared_core.stages.cache.shared import SharedTier, TieredCache
from shared_core.system import archives
from shared_core.system.redis_connection import RedisConnection

if TYPE_CHECKING:
    from shared_core.stages.cache.learned.student import Student
    from shared_core.stages.cache.similar.index import Index

log = logging.getLogger("laya_plugins")


class CacheState(NamedTuple):
    """A cache's stored data, which a reload keeps as long as the model's scores are unchanged."""

    exact: exact.ExactCache
    space_key: str = ""
    lsh: "Index | None" = None
    student: "Student | None" = None


def open_cache(
    section: CacheSection, spec: CacheSpec, previous: CacheState | None = None
) -> tuple[Cache, CacheState | None]:
    """Build a cache, and return it with its state (`None` if caching is off).

    The entries of `previous`, the state from before a reload, are reused if they are still valid.

    Raises:
        BundleError: `max_bytes` is too small for one entry, the cache does not fit in memory, or
            the bundle cannot use similar or learned hits.
    """
    if section.mode == "off":
        return NoCache(), None
    cache: Cache
    try:
        if section.mode == "exact" or section.max_disagreement == 0:
            state = CacheState(_open_exact(section, spec, 0, previous))
            cache, warm_up_rows = state.exact, PERIOD_ROWS
        else:
            open_guarded = _open_learned if section.mode == "learned" else _open_similar
            cache, state = open_guarded(section, spec, previous)
            warm_up_rows = 2 * PERIOD_ROWS
    except MemoryError:
        raise BundleError("cache: it does not fit in memory; lower size or max_bytes") from None
    return Bypass(cache, warm_up_rows) if section.bypass == "auto" else cache, state


def with_shared_tier(
    local: Cache, redis: RedisConnection, section: CacheSection, spec: CacheSpec, ttl: float
) -> Cache:
    """Return a replica's cache with the Redis tier behind it. `ttl` is in seconds."""
    tier = SharedTier(redis, spec, min(ttl, section.ttl_seconds or ttl))
    return TieredCache(local, Bypass(tier, PERIOD_ROWS) if section.bypass == "auto" else tier)


def _open_exact(
    section: CacheSection, spec: CacheSpec, index_bytes: int, previous: CacheState | None
) -> exact.ExactCache:
    width = len(spec.model.classes)
    entry_bytes = exact.bytes_per_entry(width) + index_bytes
    size = (
        min(section.size, section.max_bytes // entry_bytes) if section.max_bytes else section.size
    )
    if not size:
        raise BundleError(f"cache: one entry takes {entry_bytes} bytes; raise max_bytes")
    if previous and previous.exact.identity == (spec.key, size, section.ttl_seconds):
        return previous.exact
    return exact.ExactCache(spec.key, spec.slots, width, size, section.ttl_seconds)


def _open_similar(
    section: CacheSection, spec: CacheSpec, previous: CacheState | None
) -> tuple[Cache, CacheState]:
    # Imported here because their kernels are slow to load.
    from shared_core.stages.cache.guard.stage import GuardedCache
    from shared_core.stages.cache.similar import index, vote

    random = np.random.default_rng(section.seed)
    space = spec.space(random)
    exact_cache = _open_exact(section, spec, index.bytes_per_entry(space.dimensions), previous)
    can_keep_index = (
        previous and previous.exact is exact_cache and previous.space_key == spec.space_key != ""
    )
    lsh = (
        previous.lsh
        if previous and previous.lsh and can_keep_index
        else index.Index(exact_cache, space)
    )
    cache = GuardedCache(exact_cache, vote.NeighbourVote(lsh, section, spec), section, spec, random)
    return cache, CacheState(exact_cache, spec.space_key, lsh)


def _open_learned(
    section: CacheSection, spec: CacheSpec, previous: CacheState | None
) -> tuple[Cache, CacheState]:
    from shared_core.stages.cache.guard.stage import GuardedCache
    from shared_core.stages.cache.learned import storage
    from shared_core.stages.cache.learned.student import Student
    from shared_core.stages.cache.learned.suggester import StudentSuggester

    hasher, exact_cache = spec.hasher(), _open_exact(section, spec, 0, previous)
    student = previous.student if previous and previous.exact is exact_cache else None
    if not student or student.identity != (spec.student_key, section.size, section.seed):
        student = Student(spec.student_key, spec.model, section.size, section.seed)
    if spec.taught and not student.count:
        try:
            student.learn(storage.read(spec.taught, student))
        except archives.UNREADABLE as error:
            log.warning(
                "the student starts empty, as %s cannot be used: %s; pack with --teach again",
                spec.taught,
                error,
            )
    suggester = StudentSuggester(student, hasher, section, spec)
    cache = GuardedCache(exact_cache, suggester, section, spec, np.random.default_rng(section.seed))
    return cache, CacheState(exact_cache, student=student)
