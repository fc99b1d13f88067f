"""Random-hyperplane hashing, and a bounded search for each point's nearest stored ones.

All the hash tables share `slots`, `[buckets, WAYS]`. A slot holds a place of the exact cache, plus
one, under a few bits of its key, and a bucket keeps its newest. Slots are only hints, so nothing is
ever unlinked: a place counts only while its `SPOT` names the entry that is there.
`sketches`, `[places, dimensions]`, has each place's point in eight bits a coordinate.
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

SPOT = np.dtype(
    [
        ("group", np.uint64),  # points are compared only within a group; 0 is in none
        ("sides", np.uint64),  # of a text: two bits for each pair of opposites
        ("owner", np.uint64),  # the low word of its entry's key
        ("step", np.float32),  # what one unit of its sketch stands for
        ("norm", np.float32),
        ("magnitude", np.float32),  # of its vector features, before they were scaled
    ],
    align=True,
)
NEIGHBOUR = np.dtype([("place", np.int64), ("distance", np.float32), ("cosine", np.float32)])

Spots = Annotated[Records, SPOT, 1]
Neighbours = Annotated[Records, NEIGHBOUR, 2]
Slots = Annotated[NDArray[np.uint32], np.uint32, 2]


@inline
def _dot(first: NDArray[np.int8], second: NDArray[np.int8]) -> float:
    total = np.int32(0)
    for index in range(len(first)):  # cast at each step, or Numba widens it all to 64 bits
        total = np.int32(total + np.int32(first[index]) * np.int32(second[index]))
    return float(total)


@kernel
def sketch(points: Matrix32, sketches: Matrix8, spots: Spots) -> None:
    """Round each of `points` to a sketch. One at the origin has no direction, and gets no group."""
    for at in range(len(points)):
        point, out = points[at], sketches[at]
        bits = np.uint32(0)  # of the largest coordinate; as integers, they compare in parallel
        for index in range(len(point)):
            bits = max(bits, np.uint32(np.float32(point[index]).view(np.uint32) & 0x7FFFFFFF))
        top = np.uint32(bits).view(np.float32)
        if not 1e-15 < top < 1e15:
            spots[at].group = 0
            continue
        scale = np.float32(127) / top
        for index in range(len(point)):
            out[index] = np.int8(np.rint(point[index] * scale))
        spots[at].step = top / 127
        spots[at].norm = math.sqrt(_dot(out, out)) * top / 127


@kernel
def regroup(words: Words, spots: Spots) -> None:
    """Split the groups further, by a word for each spot."""
    for at, spot in enumerate(spots):
        spot.group = mix(mix(spot.group) + words[at]) | ONE


@kernel
def hash_points(
    planes: Matrix32, picks: Bits, points: Matrix32, sums: Floats32, keys: Bits
) -> None:
    """Give each point a key in each table: the sides that it is on of that table's hyperplanes.

    `planes` is `[dimensions + 1, PLANES]`, with the offsets last. `picks`, `[tables, 2]`, has a bit
    for each plane that a table uses. `keys` is `[points, tables]`, and `sums` is scratch.
    """
    for at in range(len(points)):
        offsets = planes[-1]
        for plane in range(len(sums)):
            sums[plane] = offsets[plane]
        for index, coordinate in enumerate(points[at]):
            normals = planes[index]
            for plane in range(len(sums)):
                sums[plane] += coordinate * normals[plane]
        low = high = np.uint64(0)
        for plane in range(64):
            low |= np.uint64(sums[plane] > 0) << np.uint64(plane)
            high |= np.uint64(sums[plane + 64] > 0) << np.uint64(plane)
        for table in range(len(picks)):
            keys[at, table] = mix(low & picks[table, 0]) ^ (high & picks[table, 1])


@inline
def _address(slots: Slots, places: int, key: np.uint64, table: int, group: np.uint64) -> Any:
    """A key's bucket, and its tag in the bits that `places`, a mask, leaves free."""
    word = mix(mix(key + group) + np.uint64(table))
    bucket = (word >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32)
    return np.int64(bucket), np.int64(word) & 0xFFFFFFFF & ~places


@inline
def _gather(slots: Slots, places: int, keys: Bits, at: int, group: np.uint64, found: Links) -> int:
    """List at the front of `found` the distinct places in a point's buckets, and count them."""
    seen = found[TABLES * WAYS :]
    for index in range(len(seen)):
        seen[index] = 0
    for table in range(TABLES):
        prefetch(slots, _address(slots, places, keys[at, table], table, group)[0] * WAYS * 4)
    count = 0
    for table in range(TABLES):
        bucket, tag = _address(slots, places, keys[at, table], table, group)
        for slot in slots[bucket]:
            link = np.int64(slot) & places
            if link and np.int64(slot) - link == tag:
                index = int(link) & (len(seen) - 1)
                while seen[index] and seen[index] != link:
                    index = (index + 1) & (len(seen) - 1)
                if not seen[index]:
                    seen[index], found[count] = link, link - 1
                    count += 1
    return count


@inline
def _pairs(sides: np.uint64) -> np.uint64:
    """A bit for each pair of opposites of which either side is taken."""
    return (sides | sides >> ONE) & np.uint64(0x5555_5555_5555_5555)


@kernel
def search(
    slots: Slots,
    places: int,
    spots: Spots,
    sketches: Matrix8,
    entries: Entries,
    found: Links,
    oldest: float,
    own_spots: Spots,
    own_sketches: Matrix8,
    keys: Bits,
    neighbours: Neighbours,
) -> None:
    """Fill `neighbours`, `[points, wanted]`, nearest first and then with a place of -1.

    A neighbour is of the same group, on no opposite side, and of much the same direction and
    magnitude. Distances are relative to that magnitude. `found` is scratch.
    """
    size, wanted = sketches.shape[1], neighbours.shape[1]
    for at, own in enumerate(own_spots):
        nearest = neighbours[at]
        for neighbour in nearest:
            neighbour.place, neighbour.distance = -1, math.inf
        count = _gather(slots, places, keys, at, own.group, found) if own.group else 0
        for place in found[:count]:
            prefetch(spots, place * spots.itemsize)
            for offset in range(0, size + 63, 64):
                prefetch(sketches, place * size + offset)
        for place in found[:count]:
            spot = spots[place]
            ratio = max(spot.norm, own.norm) / min(spot.norm, own.norm)
            if spot.group != own.group or ratio > MAX_MAGNITUDE_RATIO:
                continue
            if spot.magnitude > 2 * own.magnitude or own.magnitude > 2 * spot.magnitude:
                continue
            if _pairs(spot.sides) & _pairs(own.sides) & _pairs(spot.sides ^ own.sides):
                continue
            cosine = _dot(own_sketches[at], sketches[place])
            cosine *= own.step / own.norm * (spot.step / spot.norm)
            distance = math.sqrt(max(ratio + 1 / ratio - 2 * cosine, 0.0))
            if cosine < MIN_COSINE or distance >= nearest[-1].distance:
                continue
            if entries[place].low != spot.owner or entries[place].born < oldest:
                continue
            rank = wanted - 1
            while rank and nearest[rank - 1].distance > distance:
                nearest[rank] = nearest[rank - 1]
                rank -= 1
            nearest[rank].place, nearest[rank].distance = place, distance
            nearest[rank].cosine = cosine


@kernel
def insert(
    slots: Slots,
    places: int,
    spots: Spots,
    sketches: Matrix8,
    misses: Misses,
    own_spots: Spots,
    own_sketches: Matrix8,
    keys: Bits,
) -> None:
    """Index each of `misses` that the exact cache has stored."""
    for at, miss in enumerate(misses):
        if miss.place < 0 or not own_spots[at].group:
            continue
        spots[miss.place] = own_spots[at]
        spots[miss.place].owner = miss.low
        source, target = own_sketches[at], sketches[miss.place]
        for index in range(len(source)):
            target[index] = source[index]
        for table in range(TABLES):
            bucket, tag = _address(slots, places, keys[at, table], table, own_spots[at].group)
            for way in range(WAYS - 1, 0, -1):
                slots[bucket, way] = slots[bucket, way - 1]
            slots[bucket, 0] = tag | (miss.place + 1)
