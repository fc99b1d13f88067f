"""The exact cache: a chained hash table in preallocated arrays, evicting by the CLOCK rule.

`entries` has an `ENTRY` for each place, and `scores`, `[places, classes]`, has that place's scores.
`buckets` has the first place of each chain, and its length is a power of two. Links count from 1
and end with 0, so that all three start as zeros, which cost no memory until they are used.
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
        ("born", np.float64),  # when it was stored, if entries expire
        ("next", np.int32),
        ("rung", np.int8),
        ("truncated", np.bool_),
        ("filled", np.bool_),
        ("used", np.bool_),  # since the hand last passed
    ],
    align=True,
)

MISS = np.dtype(
    [
        ("high", np.uint64),
        ("low", np.uint64),
        ("row", np.int64),
        ("twin", np.int64),  # the first row of the batch that has this key, perhaps this one
        ("place", np.int64),  # where it has been stored, or -1
    ]
)

Entries = Annotated[Records, ENTRY, 1]
Misses = Annotated[Records, MISS, 1]


@inline
def _bucket(table: Links, low: np.uint64) -> int:
    return np.int64(low & np.uint64(len(table) - 1))  # type: ignore[return-value]


@inline
def _find(entries: Entries, buckets: Links, high: np.uint64, low: np.uint64) -> int:
    """The place that holds a key, or -1."""
    place: int = buckets[_bucket(buckets, low)] - 1
    while place >= 0 and (entries[place].high != high or entries[place].low != low):
        place = entries[place].next - 1
    return place


@inline
def take(
    entries: Entries,
    scores: Scores,
    place: int,
    batch_scores: Scores,
    outcome: Outcomes,
    row: int,
    state: int,
) -> None:
    """Give a row what is stored at a place."""
    outcome[row].state = state
    outcome[row].rung = entries[place].rung
    outcome[row].truncated = entries[place].truncated
    for column in range(scores.shape[1]):
        batch_scores[row, column] = scores[place, column]


@inline
def _key(seed: Words, slots: Ints, values: Matrix, row: int) -> tuple[np.uint64, np.uint64]:
    high, low = seed[0], seed[1]
    for slot in slots:
        word = np.float64(values[row, slot]).view(np.uint64)
        high, low = mix(high ^ word) + low, mix(low + word) ^ high
    return high, low


@kernel
def name_rows(seed: Words, slots: Ints, values: Matrix, keys: Bits) -> None:
    """Give each row its key: the high word, and the low."""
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
    """Answer those of `rows` whose `values`, at `slots`, were stored at `oldest` or later.

    Writes a `MISS` for each of the others, moves them to the front of `rows`, and counts them.
    """
    missed = 0
    for row in rows:
        high, low = _key(seed, slots, values, row)
        place = _find(entries, buckets, high, low)
        if place >= 0 and entries[place].born >= oldest:
            entries[place].used = True
            take(entries, scores, place, batch_scores, outcome, row, EXACT)
        else:
            miss = misses[missed]
            miss.high, miss.low, miss.row, miss.twin, miss.place = high, low, row, row, -1
            rows[missed] = row
            missed += 1
    return missed


@kernel
def pair(misses: Misses, outcome: Outcomes, seen: Links, rows: Rows) -> int:
    """Find the twins among the pending `misses`. Lists the distinct in `rows`, and counts them.

    `seen` is zeros, for an open-addressed table: a power of two, and longer than `misses`.
    """
    count = 0
    for number, miss in enumerate(misses):
        if outcome[miss.row].state != PENDING:
            continue
        at = _bucket(seen, miss.low)
        while seen[at]:
            other = misses[seen[at] - 1]
            if other.high == miss.high and other.low == miss.low:
                break
            at = (at + 1) & (len(seen) - 1)
        if not seen[at]:
            seen[at] = number + 1
            rows[count] = miss.row
            count += 1
        miss.twin = misses[seen[at] - 1].row
    return count


@inline
def _evict(entries: Entries, buckets: Links, hand: int) -> int:
    """Free the first place from `hand` on that has not been used since the hand last passed."""
    while entries[hand].used:
        entries[hand].used = False
        hand = (hand + 1) % len(entries)
    if entries[hand].filled:
        bucket = _bucket(buckets, entries[hand].low)
        before = buckets[bucket] - 1
        if before == hand:
            buckets[bucket] = entries[hand].next
        else:
            while entries[before].next - 1 != hand:
                before = entries[before].next - 1
            entries[before].next = entries[hand].next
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
    """Keep what the model said of `misses`, and hand it to their twins. Returns the new `hand`."""
    for miss in misses:
        if outcome[miss.twin].state != MODEL:
            continue
        if miss.row != miss.twin:
            outcome[miss.row].state = EXACT
            outcome[miss.row].rung = outcome[miss.twin].rung
            outcome[miss.row].truncated = outcome[miss.twin].truncated
            for column in range(scores.shape[1]):
                batch_scores[miss.row, column] = batch_scores[miss.twin, column]
            continue
        place = _find(entries, buckets, miss.high, miss.low)  # expired, or another thread's
        if place < 0:
            place = _evict(entries, buckets, hand)
            entry, bucket = entries[place], _bucket(buckets, miss.low)
            entry.high, entry.low, entry.filled = miss.high, miss.low, True
            entry.next = buckets[bucket]
            buckets[bucket] = place + 1
            hand = (place + 1) % len(entries)
        entry, miss.place = entries[place], place
        entry.rung, entry.truncated = outcome[miss.row].rung, outcome[miss.row].truncated
        entry.born = now
        for column in range(scores.shape[1]):
            scores[place, column] = batch_scores[miss.row, column]
    return hand
