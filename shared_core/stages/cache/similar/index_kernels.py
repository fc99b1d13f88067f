"""Random-hyperplane hashing, and a bounded search for the stored points nearest to a query.

All the hash tables share `slots`, `[buckets, WAYS]`, and each bucket keeps its newest slots. The
low bits of a slot (`position_mask`) hold a position in the exact cache plus one, and the high bits
hold a tag from the LSH key. Slots are only hints, so they are never removed: a position is valid
only while the `entry_key` in its `POINT_INFO` matches the entry that is stored there.

`infos` has a `POINT_INFO` for each position. `sketches`, `[positions, dimensions]`, has each
position's point, quantised to eight bits per coordinate.
"""

import math
from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.native.arrays import Bits, Floats32, Links, Matrix8, Matrix32, Records, Words
from shared_core.native.intrinsics import prefetch
from shared_core.native.jit import ONE, inline, kernel, mix
from shared_core.stages.cache.kernels import Entries, Misses

WAYS: Final = 8
TABLES: Final = 16
PLANES: Final = 128
MIN_COSINE: Final = 0.25
MAX_MAGNITUDE_RATIO: Final = 1.5

POINT_INFO = np.dtype(
    [
        ("group", np.uint64),  # points are compared only within a group; 0 means no group
        ("antonym_bits", np.uint64),  # for a text: two bits for each pair of opposite words
        ("entry_key", np.uint64),  # the low word of its cache entry's key
        ("step", np.float32),  # the quantisation step of its sketch
        ("norm", np.float32),
        ("magnitude", np.float32),  # of its vector features, before they were scaled
    ],
    align=True,
)
NEIGHBOUR = np.dtype([("position", np.int64), ("distance", np.float32), ("cosine", np.float32)])

PointInfos = Annotated[Records, POINT_INFO, 1]
Neighbours = Annotated[Records, NEIGHBOUR, 2]
Slots = Annotated[NDArray[np.uint32], np.uint32, 2]


@inline
def _dot(first: NDArray[np.int8], second: NDArray[np.int8]) -> float:
    total = np.int32(0)
    for index in range(len(first)):  # cast at each step, or Numba widens it all to 64 bits
        total = np.int32(total + np.int32(first[index]) * np.int32(second[index]))
    return float(total)


@kernel
def sketch(points: Matrix32, sketches: Matrix8, infos: PointInfos) -> None:
    """Quantise `points` into `sketches`, both `[points, dimensions]`, and set each step and norm.

    A point at the origin has no direction, so it gets no group and is never compared.
    """
    for row in range(len(points)):
        point, out = points[row], sketches[row]
        # The largest coordinate is found by its bits, because an integer maximum vectorises.
        bits = np.uint32(0)
        for index in range(len(point)):
            bits = max(bits, np.uint32(np.float32(point[index]).view(np.uint32) & 0x7FFFFFFF))
        largest = np.uint32(bits).view(np.float32)
        if not 1e-15 < largest < 1e15:
            infos[row].group = 0
            continue
        scale = np.float32(127) / largest
        for index in range(len(point)):
            out[index] = np.int8(np.rint(point[index] * scale))
        infos[row].step = largest / 127
        infos[row].norm = math.sqrt(_dot(out, out)) * largest / 127


@kernel
def regroup(words: Words, infos: PointInfos) -> None:
    """Split the groups further: points stay together only if their `words`, one each, are equal."""
    for row, info in enumerate(infos):
        info.group = mix(mix(info.group) + words[row]) | ONE


@kernel
def hash_points(
    planes: Matrix32, plane_masks: Bits, points: Matrix32, sums: Floats32, keys: Bits
) -> None:
    """Give each point a key in each table, from the side it is on of that table's hyperplanes.

    `planes` is `[dimensions + 1, PLANES]`, with the offsets last. `plane_masks`, `[tables, 2]`, has
    a bit for each plane that a table uses. `keys` is `[points, tables]`, and `sums` is scratch.
    """
    for row in range(len(points)):
        offsets = planes[-1]
        for plane in range(len(sums)):
            sums[plane] = offsets[plane]
        for index, coordinate in enumerate(points[row]):
            normals = planes[index]
            for plane in range(len(sums)):
                sums[plane] += coordinate * normals[plane]
        low = high = np.uint64(0)
        for plane in range(64):
            low |= np.uint64(sums[plane] > 0) << np.uint64(plane)
            high |= np.uint64(sums[plane + 64] > 0) << np.uint64(plane)
        for table in range(len(plane_masks)):
            keys[row, table] = mix(low & plane_masks[table, 0]) ^ (high & plane_masks[table, 1])


@inline
def _address(slots: Slots, position_mask: int, key: np.uint64, table: int, group: np.uint64) -> Any:
    """Return a key's bucket, and its tag in the bits that `position_mask` leaves free."""
    word = mix(mix(key + group) + np.uint64(table))
    bucket = (word >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32)
    return np.int64(bucket), np.int64(word) & 0xFFFFFFFF & ~position_mask


@inline
def _collect_candidates(
    slots: Slots, position_mask: int, keys: Bits, row: int, group: np.uint64, candidates: Links
) -> int:
    """Write the distinct positions in a point's buckets to `candidates`, and return how many.

    The part of `candidates` after `TABLES * WAYS` is used as a hash set.
    """
    seen = candidates[TABLES * WAYS :]
    for index in range(len(seen)):
        seen[index] = 0
    for table in range(TABLES):
        prefetch(
            slots, _address(slots, position_mask, keys[row, table], table, group)[0] * WAYS * 4
        )
    count = 0
    for table in range(TABLES):
        bucket, tag = _address(slots, position_mask, keys[row, table], table, group)
        for slot in slots[bucket]:
            link = np.int64(slot) & position_mask
            if link and np.int64(slot) - link == tag:
                index = int(link) & (len(seen) - 1)
                while seen[index] and seen[index] != link:
                    index = (index + 1) & (len(seen) - 1)
                if not seen[index]:
                    seen[index], candidates[count] = link, link - 1
                    count += 1
    return count


@inline
def _used_pairs(antonym_bits: np.uint64) -> np.uint64:
    """Return a bit for each pair of opposites of which the text uses either word."""
    return (antonym_bits | antonym_bits >> ONE) & np.uint64(0x5555_5555_5555_5555)


@kernel
def search(
    slots: Slots,
    position_mask: int,
    infos: PointInfos,
    sketches: Matrix8,
    entries: Entries,
    candidates: Links,
    oldest: float,
    query_infos: PointInfos,
    query_sketches: Matrix8,
    keys: Bits,
    neighbours: Neighbours,
) -> None:
    """Fill `neighbours`, `[queries, count]`, nearest first, padded with a position of -1.

    A neighbour is in the same group as the query, has no word opposite to one of the query's, and
    has about the same direction and magnitude. Distances are relative to that magnitude.
    `query_sketches` is `[queries, dimensions]`, `keys` is `[queries, TABLES]`, and `candidates` is
    scratch.
    """
    size, max_neighbours = sketches.shape[1], neighbours.shape[1]
    for row, query in enumerate(query_infos):
        nearest = neighbours[row]
        for neighbour in nearest:
            neighbour.position, neighbour.distance = -1, math.inf
        count = (
            _collect_candidates(slots, position_mask, keys, row, query.group, candidates)
            if query.group
            else 0
        )
        for position in candidates[:count]:
            prefetch(infos, position * infos.itemsize)
            for offset in range(0, size + 63, 64):
                prefetch(sketches, position * size + offset)
        for position in candidates[:count]:
            info = infos[position]
            ratio = max(info.norm, query.norm) / min(info.norm, query.norm)
            if info.group != query.group or ratio > MAX_MAGNITUDE_RATIO:
                continue
            if info.magnitude > 2 * query.magnitude or query.magnitude > 2 * info.magnitude:
                continue
            if (
                _used_pairs(info.antonym_bits)
                & _used_pairs(query.antonym_bits)
                & _used_pairs(info.antonym_bits ^ query.antonym_bits)
            ):
                continue
            cosine = _dot(query_sketches[row], sketches[position])
            cosine *= query.step / query.norm * (info.step / info.norm)
            distance = math.sqrt(max(ratio + 1 / ratio - 2 * cosine, 0.0))
            if cosine < MIN_COSINE or distance >= nearest[-1].distance:
                continue
            if entries[position].low != info.entry_key or entries[position].stored_at < oldest:
                continue
            rank = max_neighbours - 1
            while rank and nearest[rank - 1].distance > distance:
                nearest[rank] = nearest[rank - 1]
                rank -= 1
            nearest[rank].position, nearest[rank].distance = position, distance
            nearest[rank].cosine = cosine


@kernel
def insert(
    slots: Slots,
    position_mask: int,
    infos: PointInfos,
    sketches: Matrix8,
    misses: Misses,
    new_infos: PointInfos,
    new_sketches: Matrix8,
    keys: Bits,
) -> None:
    """Index each of `misses` that the exact cache has stored.

    `new_infos`, `new_sketches` and `keys`, `[misses, TABLES]`, have a row for each miss.
    """
    for row, miss in enumerate(misses):
        if miss.position < 0 or not new_infos[row].group:
            continue
        infos[miss.position] = new_infos[row]
        infos[miss.position].entry_key = miss.low
        source, target = new_sketches[row], sketches[miss.position]
        for index in range(len(source)):
            target[index] = source[index]
        for table in range(TABLES):
            bucket, tag = _address(
                slots, position_mask, keys[row, table], table, new_infos[row].group
            )
            for way in range(WAYS - 1, 0, -1):
                slots[bucket, way] = slots[bucket, way - 1]
            slots[bucket, 0] = tag | (miss.position + 1)
