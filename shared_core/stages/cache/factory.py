"""Putting together the cache that a `[cache]` section asks for."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.bundle.manifest import CacheSection
from shared_core.stages.cache import exact
from shared_core.stages.cache.base import Cache, CacheSpec, NoCache
from shared_core.stages.cache.bypass import STINT_ROWS, Bypass
from shared_core.stages.cache.shared import SharedTier, Tiers
from shared_core.system.redis_connection import RedisConnection

if TYPE_CHECKING:
    from shared_core.stages.cache.similar.index import Index


class CacheState(NamedTuple):
    """What a cache holds, which a reload keeps for as long as the scores stand."""

    exact: exact.ExactCache
    space_key: str = ""
    lsh: "Index | None" = None


def open_cache(
    section: CacheSection, subject: CacheSpec, kept: CacheState | None = None
) -> tuple[Cache, CacheState | None]:
    if section.mode == "off":
        return NoCache(), None
    cache: Cache
    if section.mode == "exact" or section.max_disagreement == 0:
        memory = CacheState(_exact(section, subject, 0, kept))
        cache, warm_up_rows = memory.exact, STINT_ROWS
    else:
        cache, memory = _similar(section, subject, kept)
        warm_up_rows = 2 * STINT_ROWS
    return Bypass(cache, warm_up_rows) if section.bypass == "auto" else cache, memory


def with_shared_tier(
    own: Cache, link: RedisConnection, section: CacheSection, subject: CacheSpec, ttl: float
) -> Cache:
    """A replica's cache, with the shared tier behind it."""
    tier = SharedTier(link, subject, min(ttl, section.ttl_seconds or ttl))
    return Tiers(own, Bypass(tier, STINT_ROWS) if section.bypass == "auto" else tier)


def _exact(
    section: CacheSection, subject: CacheSpec, more_bytes: int, kept: CacheState | None
) -> exact.ExactCache:
    width = len(subject.model.classes)
    each = exact.bytes_an_entry(width) + more_bytes
    size = min(section.size, section.max_bytes // each) if section.max_bytes else section.size
    if not size:
        raise BundleError(f"cache: one entry takes {each} bytes; raise max_bytes")
    if kept and kept.exact.identity == (subject.key, size, section.ttl_seconds):
        return kept.exact
    return exact.ExactCache(subject.key, subject.slots, width, size, section.ttl_seconds)


def _similar(
    section: CacheSection, subject: CacheSpec, kept: CacheState | None
) -> tuple[Cache, CacheState]:
    from shared_core.stages.cache.similar import (
        index,
        stage,  # their kernels take a while to load
    )

    random = np.random.default_rng(section.seed)
    space = subject.space(random)
    store = _exact(section, subject, index.bytes_an_entry(space.dimensions), kept)
    is_same = kept and kept.exact is store and kept.space_key == subject.space_key != ""
    own = kept.lsh if kept and kept.lsh and is_same else index.Index(store, space)
    return stage.SimilarCache(own, section, subject, random), CacheState(
        store, subject.space_key, own
    )
