"""The exact cache: a chained hash table in preallocated arrays, with CLOCK eviction.

`entries` has an `ENTRY` at each position, and `scores`, `[positions, classes]`, has that entry's
scores. `buckets` holds the link to the first entry of each chain, and its length is a power of two.
A link is a position plus one, and 0 ends a chain. All three arrays can therefore start as zeros,
which take no memory until they are written.
"""

from typing import Annotated

import numpy as np

from shared_core.native.arrays import Bits, Ints, Links, Matrix, Records, Rows, Scores, Words
from shared_core.native.jit import inline, kernel, mix
from shared_core.stages.batch import EXACT, MODEL, PENDING, Outcomes

ENTRY = np.dtype(
    [
        ("high", np.uint64),  # the key: 128 bits of hash
        ("low", np.uint64),
        ("stored_at", np.float64),  # set only if entries expire
        ("next", np.int32),
        ("rung", np.int8),
        ("truncated", np.bool_),
        ("filled", np.bool_),
        ("used", np.bool_),  # it has had a hit since the CLOCK hand last passed it
    ],
    align=True,
)

MISS = np.dtype(
    [
        ("high", np.uint64),
        ("low", np.uint64),
        ("row", np.int64),
        ("first_row", np.int64),  # the batch's first row with this key, which may be `row`
        ("position", np.int64),  # where in `entries` it was stored, or -1
    ]
)

Entries = Annotated[Records, ENTRY, 1]
Misses = Annotated[Records, MISS, 1]


@inline
def _bucket(table: Links, low: np.uint64) -> int:
    return np.int64(low & np.uint64(len(table) - 1))  # type: ignore[return-value]


@inline
def _find(entries: Entries, buckets: Links, high: np.uint64, low: np.uint64) -> int:
    """Return the position of the entry with this key, or -1."""
    position: int = buckets[_bucket(buckets, low)] - 1
    while position >= 0 and (entries[position].high != high or entries[position].low != low):
        position = entries[position].next - 1
    return position


@inline
def copy_entry(
    entries: Entries,
    scores: Scores,
    position: int,
    batch_scores: Scores,
    outcome: Outcomes,
    row: int,
    state: int,
) -> None:
    """Copy the entry at `position` into a row of the batch, and set that row's `state`."""
    outcome[row].state = state
    outcome[row].rung = entries[position].rung
    outcome[row].truncated = entries[position].truncated
    for column in range(scores.shape[1]):
        batch_scores[row, column] = scores[position, column]


@inline
def _key(seed: Words, slots: Ints, values: Matrix, row: int) -> tuple[np.uint64, np.uint64]:
    high, low = seed[0], seed[1]
    for slot in slots:
        word = np.float64(values[row, slot]).view(np.uint64)
        high, low = mix(high ^ word) + low, mix(low + word) ^ high
    return high, low


@kernel
def hash_rows(seed: Words, slots: Ints, values: Matrix, keys: Bits) -> None:
    """Hash the `slots` of each row of `values` into `keys`, `[rows, 2]`: high word, low word."""
    for row in range(len(values)):
        keys[row, 0], keys[row, 1] = _key(seed, slots, values, row)


@kernel
def look_up(
    entries: Entries,
    buckets: Links,
    scores: Scores,
    seed: Words,
    slots: Ints,
    oldest: float,
    values: Matrix,
    rows: Rows,
    batch_scores: Scores,
    outcome: Outcomes,
    misses: Misses,
) -> int:
    """Answer each of `rows` whose key has an entry that was stored at time `oldest` or later.

    The key is a hash of the row's `slots` in `values`, `[batch rows, all slots]`. Each other row
    gets a `MISS` in `misses` and moves to the front of `rows`. Returns the number of misses.
    """
    miss_count = 0
    for row in rows:
        high, low = _key(seed, slots, values, row)
        position = _find(entries, buckets, high, low)
        if position >= 0 and entries[position].stored_at >= oldest:
            entries[position].used = True
            copy_entry(entries, scores, position, batch_scores, outcome, row, EXACT)
        else:
            miss = misses[miss_count]
            miss.high, miss.low, miss.row, miss.first_row, miss.position = high, low, row, row, -1
            rows[miss_count] = row
            miss_count += 1
    return miss_count


@kernel
def holds(
    entries: Entries, buckets: Links, seed: Words, slots: Ints, oldest: float, values: Matrix
) -> bool:
    """Return whether `look_up` would answer every row of `values`."""
    for row in range(len(values)):
        high, low = _key(seed, slots, values, row)
        position = _find(entries, buckets, high, low)
        if position < 0 or entries[position].stored_at < oldest:
            return False
    return True


@kernel
def deduplicate(misses: Misses, outcome: Outcomes, seen: Links, rows: Rows) -> int:
    """Find the pending `misses` that share a key, and set each one's `first_row`.

    Writes one row for each distinct key into `rows`, and returns their number. `seen` is an
    open-addressed hash table: all zeros, with a length that is a power of two above `len(misses)`.
    """
    count = 0
    for index, miss in enumerate(misses):
        if outcome[miss.row].state != PENDING:
            continue
        probe = _bucket(seen, miss.low)
        while seen[probe]:
            earlier = misses[seen[probe] - 1]
            if earlier.high == miss.high and earlier.low == miss.low:
                break
            probe = (probe + 1) & (len(seen) - 1)
        if not seen[probe]:
            seen[probe] = index + 1
            rows[count] = miss.row
            count += 1
        miss.first_row = misses[seen[probe] - 1].row
    return count


@inline
def _evict(entries: Entries, buckets: Links, hand: int) -> int:
    """Free the first position from `hand` on that has had no hit since the hand last passed it."""
    while entries[hand].used:
        entries[hand].used = False
        hand = (hand + 1) % len(entries)
    if entries[hand].filled:
        bucket = _bucket(buckets, entries[hand].low)
        previous = buckets[bucket] - 1
        if previous == hand:
            buckets[bucket] = entries[hand].next
        else:
            while entries[previous].next - 1 != hand:
                previous = entries[previous].next - 1
            entries[previous].next = entries[hand].next
    return hand


@kernel
def store(
    entries: Entries,
    buckets: Links,
    scores: Scores,
    hand: int,
    now: float,
    misses: Misses,
    batch_scores: Scores,
    outcome: Outcomes,
) -> int:
    """Store the model's scores for `misses`, and copy them to the duplicate rows of the batch.

    `batch_scores` is `[batch rows, classes]`. Returns the new position of the CLOCK hand.
    """
    for miss in misses:
        if outcome[miss.first_row].state != MODEL:
            continue
        if miss.row != miss.first_row:
            outcome[miss.row].state = EXACT
            outcome[miss.row].rung = outcome[miss.first_row].rung
            outcome[miss.row].truncated = outcome[miss.first_row].truncated
            for column in range(scores.shape[1]):
                batch_scores[miss.row, column] = batch_scores[miss.first_row, column]
            continue
        # The key may be there already: expired, or just stored by another thread.
        position = _find(entries, buckets, miss.high, miss.low)
        if position < 0:
            position = _evict(entries, buckets, hand)
            entry, bucket = entries[position], _bucket(buckets, miss.low)
            entry.high, entry.low, entry.filled = miss.high, miss.low, True
            entry.next = buckets[bucket]
            buckets[bucket] = position + 1
            hand = (position + 1) % len(entries)
        entry, miss.position = entries[position], position
        entry.rung, entry.truncated = outcome[miss.row].rung, outcome[miss.row].truncated
        entry.stored_at = now
        for column in range(scores.shape[1]):
            scores[position, column] = batch_scores[miss.row, column]
    return hand
