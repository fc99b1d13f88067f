"""For tools: computing windows without a model or a store."""

from shared_core.bundle.features import DURATION, Number, Windowed, seconds_in
from shared_core.stages.rules.problems import errors_located_at
from shared_core.stages.rules.spans import WindowSlots, spans_in
from shared_core.stages.rules.syntax import parse_condition
from shared_core.stages.windows.factory import open_windows
from shared_core.stages.windows.groups import ACTION, GroupReader
from shared_core.stages.windows.history import SortedCounter
from shared_core.stages.windows.memory_store import MemoryStore
from shared_core.stages.windows.snapshots import snapshot_paths
from shared_core.stages.windows.stage import Windows
from shared_core.stages.windows.store import ADD, EVENT

__all__ = [
    "ACTION",
    "ADD",
    "DURATION",
    "EVENT",
    "GroupReader",
    "MemoryStore",
    "Number",
    "SortedCounter",
    "WindowSlots",
    "Windowed",
    "Windows",
    "errors_located_at",
    "open_windows",
    "parse_condition",
    "seconds_in",
    "snapshot_paths",
    "spans_in",
]
