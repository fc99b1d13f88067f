"""A hash table from 64-bit hashes to event numbers, with linear probing.

Nothing is deleted. An entry whose event is older than `oldest` counts as absent, and is reused.
"""

from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Records
from shared_core.native.jit import ONE, kernel, mix, subroutine
from shared_core.stages.windows.tree_kernels import NONE

ENTRY: Final = np.dtype([("hash", np.uint64), ("event", np.int64)], align=True)
"""An entry that has never been used has the hash 0."""
Index = Annotated[Records, ENTRY, 1]


@subroutine
def hashed(first: Any, second: Any) -> Any:
    return mix(mix(first) + second) | ONE


@subroutine
def find(index: Index, hash_: Any, oldest: int) -> int:
    """Return the event for a hash, or `NONE`."""
    mask = np.uint64(len(index) - 1)
    slot = (hash_ >> ONE) & mask
    while index[slot].hash and index[slot].hash != hash_:
        slot = (slot + ONE) & mask
    return index[slot].event if index[slot].hash and index[slot].event >= oldest else NONE


@subroutine
def put(index: Index, hash_: Any, event: int, oldest: int) -> int:
    """Set the event for a hash. Returns 1 if that took an entry which had never been used."""
    mask, reusable = np.uint64(len(index) - 1), NONE
    slot = (hash_ >> ONE) & mask
    while index[slot].hash and index[slot].hash != hash_:
        if reusable == NONE and index[slot].event < oldest:
            reusable = np.int64(slot)  # type: ignore[assignment]
        slot = (slot + ONE) & mask
    entry = index[slot] if index[slot].hash or reusable == NONE else index[reusable]
    is_new = not entry.hash
    entry.hash, entry.event = hash_, event
    return int(is_new)


@kernel
def copy_live(old: Index, new: Index, oldest: int) -> None:
    """Put the entries of `old` that are still in use into `new`, which is all zeros."""
    for entry in old:
        if entry.hash and entry.event >= oldest:
            put(new, entry.hash, entry.event, oldest)
