"""A key's events of one measure, as a balanced tree in order of time and then of arrival.

The tree is a treap, and each node holds the totals of its subtree. So adding an event, removing
one, or totalling any range takes a number of steps that is logarithmic in the key's events.

`nodes` is a ring. An event is named by its number in order of arrival, and is at that number modulo
the ring's length, which is a power of two. `path` is scratch, for one node of each level.
"""

import math
from typing import Any, Final

import numpy as np

from shared_core.native.arrays import Ints
from shared_core.native.jit import mix, subroutine
from shared_core.stages.windows.store import SUM_SCALE

NONE: Final = -1
MAX_DEPTH: Final = 256
"""Priorities are random, so a tree of a billion events is under 100 levels deep."""

NODE: Final = np.dtype(
    [
        ("left", np.int64),
        ("right", np.int64),
        ("time", np.float64),
        ("amount", np.float64),
        ("count", np.int64),
        ("total", np.float64),
        ("error", np.float64),  # what rounding took from `total`, so that sums have 106 bits
        ("low", np.float64),
        ("high", np.float64),
        ("previous", np.int64),  # for `distinct`: the event before this one with the same value
    ],
    align=True,
)
Totals = tuple[int, float, float, float, float]
"""The fields of a `NODE` from `count` to `high`."""


@subroutine
def at(nodes: Any, event: int) -> Any:
    return nodes[np.uint64(event & (len(nodes) - 1))]


@subroutine
def is_before(nodes: Any, event: int, time: float, later_event: int) -> bool:
    """Return whether an event comes before the position of `later_event` at `time`."""
    own_time = at(nodes, event).time
    return own_time < time or (own_time == time and event < later_event)


@subroutine
def no_totals() -> Totals:
    return 0, 0.0, 0.0, math.inf, -math.inf


@subroutine
def totals_of(amount: float) -> Totals:
    return 1, amount * SUM_SCALE, 0.0, amount, amount


@subroutine
def joined(first: Totals, second: Totals) -> Totals:
    total = first[1] + second[1]
    absorbed = total - first[1]
    error = (first[1] - (total - absorbed)) + (second[1] - absorbed) + (first[2] + second[2])
    rounded = total + error
    low, high = min(first[3], second[3]), max(first[4], second[4])
    return first[0] + second[0], rounded, error - (rounded - total), low, high


@subroutine
def _with_subtree(totals: Totals, nodes: Any, event: int) -> Totals:
    if event == NONE:
        return totals
    node = at(nodes, event)
    return joined(totals, (node.count, node.total, node.error, node.low, node.high))


@subroutine
def _update(nodes: Any, event: int) -> None:
    node = at(nodes, event)
    totals = _with_subtree(
        _with_subtree(totals_of(node.amount), nodes, node.left), nodes, node.right
    )
    node.count, node.total, node.error, node.low, node.high = totals


@subroutine
def _update_path(nodes: Any, path: Ints, depth: int) -> None:
    for level in range(depth - 1, -1, -1):
        _update(nodes, path[level])


@subroutine
def _descend(nodes: Any, root: int, event: int, path: Ints) -> int:
    """Write to `path` the ancestors that an event has, or would have. Returns their number."""
    depth, time, ancestor = 0, at(nodes, event).time, root
    while ancestor not in (NONE, event):
        path[depth], node = ancestor, at(nodes, ancestor)
        ancestor = node.right if is_before(nodes, ancestor, time, event) else node.left
        depth += 1
    return depth


@subroutine
def _replace(nodes: Any, root: int, path: Ints, depth: int, old: int, new: int) -> int:
    """Put `new` in the place of `old`, which has `depth` ancestors. Returns the root."""
    if not depth:
        return new
    parent = at(nodes, path[depth - 1])
    if parent.left == old:
        parent.left = new
    else:
        parent.right = new
    return root


@subroutine
def _rotate(nodes: Any, parent: int, child: int) -> None:
    """Make `child` the parent of its parent."""
    upper, lower = at(nodes, parent), at(nodes, child)
    if upper.left == child:
        upper.left, lower.right = lower.right, parent
    else:
        upper.right, lower.left = lower.left, parent


@subroutine
def _priority(event: int, salt: Any) -> Any:
    return mix(np.uint64(event) ^ salt)


@subroutine
def insert(nodes: Any, root: int, event: int, salt: Any, path: Ints) -> int:
    """Add an event whose `time` and `amount` are set. Returns the root."""
    node, depth = at(nodes, event), _descend(nodes, root, event, path)
    node.left = node.right = NONE
    if not depth:
        root = event
    elif is_before(nodes, path[depth - 1], node.time, event):
        at(nodes, path[depth - 1]).right = event
    else:
        at(nodes, path[depth - 1]).left = event
    while depth and _priority(event, salt) > _priority(path[depth - 1], salt):
        depth -= 1
        _rotate(nodes, path[depth], event)
        _update(nodes, path[depth])
        root = _replace(nodes, root, path, depth, path[depth], event)
    _update(nodes, event)
    _update_path(nodes, path, depth)
    return root


@subroutine
def remove(nodes: Any, root: int, event: int, salt: Any, path: Ints) -> int:
    """Take an event out of its tree. Returns the root, or `NONE` if the tree is now empty."""
    node, depth = at(nodes, event), _descend(nodes, root, event, path)
    while NONE not in (node.left, node.right):
        is_left = _priority(node.left, salt) > _priority(node.right, salt)
        child = node.left if is_left else node.right
        _rotate(nodes, event, child)
        root = _replace(nodes, root, path, depth, event, child)
        path[depth] = child
        depth += 1
    root = _replace(nodes, root, path, depth, event, max(node.left, node.right))
    _update_path(nodes, path, depth)
    return root


@subroutine
def set_amount(nodes: Any, root: int, event: int, amount: float, path: Ints) -> None:
    at(nodes, event).amount = amount
    _update(nodes, event)
    _update_path(nodes, path, _descend(nodes, root, event, path))


@subroutine
def total_range(
    nodes: Any, root: int, start: float, time: float, event: int
) -> tuple[Totals, float]:
    """Total the events after the time `start` and before a position. Also gives the last time."""
    top = root
    while top != NONE and not (at(nodes, top).time > start and is_before(nodes, top, time, event)):
        top = at(nodes, top).left if at(nodes, top).time > start else at(nodes, top).right
    if top == NONE:
        return no_totals(), math.nan
    totals, last_time = totals_of(at(nodes, top).amount), at(nodes, top).time
    earlier, later = at(nodes, top).left, at(nodes, top).right
    while earlier != NONE:
        node = at(nodes, earlier)
        if node.time > start:
            totals = _with_subtree(joined(totals, totals_of(node.amount)), nodes, node.right)
        earlier = node.left if node.time > start else node.right
    while later != NONE:
        node, is_inside = at(nodes, later), is_before(nodes, later, time, event)
        if is_inside:
            totals = _with_subtree(joined(totals, totals_of(node.amount)), nodes, node.left)
            last_time = node.time
        later = node.right if is_inside else node.left
    return totals, last_time
