"""What a pipeline uses that does not come from its bundle."""

from typing import NamedTuple

from shared_core.api.settings import Settings
from shared_core.audit.writer import TraceWriter
from shared_core.stages.windows.memory_store import MemoryStore
from shared_core.stages.windows.store import Store
from shared_core.system.redis_connection import RedisConnection


class SharedResources(NamedTuple):
    """Shared by all the bundle versions that one runtime serves, and kept across reloads."""

    settings: Settings
    window_store: Store
    trace: TraceWriter | None
    redis: RedisConnection | None
    checks_record_times: bool
    """Whether a record is refused if its time is further than `max_skew_seconds` from the clock."""

    @classmethod
    def offline(cls, settings: Settings) -> "SharedResources":
        """For tools: an in-memory window store, historical timestamps, no trace and no Redis."""
        store = MemoryStore(settings.max_window_events)
        return cls(settings, store, trace=None, redis=None, checks_record_times=False)
