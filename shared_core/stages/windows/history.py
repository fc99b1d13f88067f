"""Computing the windows of past records, with the kernels that serving uses."""

import math

import numpy as np

from shared_core.native.arrays import Matrix, Records
from shared_core.stages.windows.store import ADD, Events, Group


class SortedCounter:
    """Counts events that are sorted by key and then by time, and holds one key's window of them."""

    def __init__(self, group: Group) -> None:
        from shared_core.stages.windows.table import EventTable

        self._group, self._table, self._key = group, EventTable(), None

    def count(self, records: Records, amounts: Matrix) -> Matrix:
        """Return `Store.count`'s results for the next events, of which there is at least one."""
        records["arrived"], keys = records["time"], records["key"]
        last_key_starts = int(np.searchsorted(np.ascontiguousarray(keys), keys[-1]))
        results = [self._add(records[:last_key_starts], amounts[:last_key_starts])]
        if keys[-1] != self._key:
            self._key = keys[-1]
            self._table.drop_oldest(now=math.inf)
        results.append(self._add(records[last_key_starts:], amounts[last_key_starts:]))
        self._table.drop_oldest(now=float(records["time"][-1]))
        return np.vstack(results)

    def _add(self, records: Records, amounts: Matrix) -> Matrix:
        return self._table.count(Events(self._group, ADD, records, amounts), keeps=True)
