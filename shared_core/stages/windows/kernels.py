"""The kernels of the memory store, which work on the arrays of one `EventTable`.

`events`, each row of `nodes` and `answers` are rings of the same length, as in `tree_kernels`:

- `events`, `[ring]`, holds what identifies each event.
- `nodes`, `[measures, ring]`, holds each measure's trees.
- `answers`, `[ring, 1 + views]`, holds whether an event reused an id, and the values that it got.

`index` finds an event by its id, a key's tree for each measure, a key's latest event, and for
`distinct` a value's latest event. Only that latest event has the amount 1, and the others have 0.
"""

import math
import sys
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Ints, Matrix, Records, Words
from shared_core.native.jit import kernel, subroutine
from shared_core.stages.windows import tree_kernels as trees
from shared_core.stages.windows.index_kernels import Index, find, hashed, put
from shared_core.stages.windows.store import (
    ADD,
    AGGREGATES,
    EVENT,
    FILL,
    SCHEMA_BITS,
    SUM_SCALE,
    WHAT_IF,
)
from shared_core.stages.windows.tree_kernels import NODE, NONE, at, is_before

COUNT, SUM, MEAN, MIN, MAX, DISTINCT, SINCE_LAST = range(len(AGGREGATES))
OLDEST, NEXT, USED_ENTRIES, SALT = range(4)
"""The elements of `state`: the first and the next event's number, and a secret for priorities."""
UNANSWERED: Final = math.inf
UNSEEN, NOT_COUNTED = 0, -1
"""The `count` of a node that is in no tree."""

LARGEST: Final = sys.float_info.max
SCHEMA_MASK: Final = np.uint64(2**SCHEMA_BITS - 1)
LATEST: Final = np.uint64(0)

MEASURE: Final = np.dtype(
    [("column", np.int64), ("salt", np.uint64), ("is_distinct", np.int64)], align=True
)
VIEW: Final = np.dtype(
    [
        ("column", np.int64),
        ("measure", np.int64),
        ("aggregate", np.int64),
        ("seconds", np.float64),
        ("has_current", np.int64),
    ],
    align=True,
)
EventRing = Annotated[Records, EVENT, 1]
Nodes = Annotated[Records, NODE, 2]


@subroutine
def _content_hash(event: Any) -> Any:
    return hashed(hashed(event.key, event.id), event.content ^ event.more_content)


@subroutine
def _value_hash(tree_hash: Any, amount: float) -> Any:
    return hashed(tree_hash, np.uint64(amount))


@subroutine
def _is_same_record(known: Any, event: Any, has_server_time: bool, mode: int) -> bool:
    if mode == WHAT_IF or (known.content ^ event.content) & SCHEMA_MASK:
        return has_server_time or known.time == event.time
    return bool(known.content == event.content and known.more_content == event.more_content)


@subroutine
def _neighbours(nodes: Any, latest: int, time: float, event: int, oldest: int) -> tuple[int, int]:
    """Return a value's events just before and after a position, given its latest event."""
    earlier, later = latest, NONE
    while earlier >= oldest and not is_before(nodes, earlier, time, event):
        earlier, later = at(nodes, earlier).previous, earlier
    return earlier if earlier >= oldest else NONE, later


@subroutine
def _repeated_later(
    nodes: Any, root: int, start: float, time: float, event: int, oldest: int, stack: Ints
) -> int:
    """Count the values in a range whose latest event is after it, which a late record must see."""
    stack[0], size, found = root, 1, 0
    while size:
        size -= 1
        later = stack[size]
        if later == NONE:
            continue
        node = at(nodes, later)
        stack[size] = node.right
        size += 1
        if not is_before(nodes, later, time, event):
            stack[size], previous = node.left, node.previous
            size += 1
            if previous >= oldest and at(nodes, previous).time > start:
                found += is_before(nodes, previous, time, event)
    return found


@subroutine
def _aggregate(
    view: Any,
    in_range: tuple[trees.Totals, float],
    nodes: Any,
    index: Index,
    tree_hash: Any,
    amount: float,
    time: float,
    event: int,
    oldest: int,
    path: Ints,
) -> float:
    """Compute a view for the record that has this amount and position."""
    (totals, last_time), start = in_range, time - view.seconds
    has_current = view.has_current and not math.isnan(amount)
    if view.aggregate == SINCE_LAST:
        return time - last_time
    if view.aggregate == DISTINCT:
        root, values = find(index, tree_hash, oldest), totals[1] / SUM_SCALE
        values += _repeated_later(nodes, root, start, time, event, oldest, path)
        if has_current:
            latest = find(index, _value_hash(tree_hash, amount), oldest)
            earlier, _ = _neighbours(nodes, latest, time, event, oldest)
            values += earlier == NONE or at(nodes, earlier).time <= start
        return values
    if has_current:
        totals = trees.joined(totals, trees.totals_of(amount))
    count, total, _, low, high = totals
    if view.aggregate == COUNT:
        return float(count)
    if view.aggregate == SUM:
        return min(max(total / SUM_SCALE, -LARGEST), LARGEST)
    if not count:
        return math.nan
    if view.aggregate == MEAN:
        return min(max(total / count / SUM_SCALE, -LARGEST), LARGEST)
    return low if view.aggregate == MIN else high


@subroutine
def _add_to_tree(
    nodes: Any,
    index: Index,
    state: Ints,
    tree_hash: Any,
    is_distinct: bool,
    amount: float,
    event: int,
    path: Ints,
) -> None:
    node, oldest = at(nodes, event), state[OLDEST]
    root, node.amount = find(index, tree_hash, oldest), amount
    if is_distinct:
        value_hash = _value_hash(tree_hash, amount)
        latest = find(index, value_hash, oldest)
        earlier, later = _neighbours(nodes, latest, node.time, event, oldest)
        node.previous, node.amount = earlier, 1.0 * (later == NONE)
        if later != NONE:
            at(nodes, later).previous = event
        else:
            state[USED_ENTRIES] += put(index, value_hash, event, oldest)
            if earlier != NONE:
                trees.set_amount(nodes, root, earlier, 0.0, path)
    new_root = trees.insert(nodes, root, event, np.uint64(state[SALT]), path)
    if new_root != root:
        state[USED_ENTRIES] += put(index, tree_hash, new_root, oldest)


@subroutine
def _append(
    events: EventRing, nodes: Nodes, answers: Matrix, state: Ints, event: Any, time: float
) -> None:
    slot = state[NEXT] & (len(events) - 1)
    stored = events[slot]
    stored.key, stored.id, stored.time, stored.arrived = event.key, event.id, time, event.arrived
    stored.content, stored.more_content = event.content, event.more_content
    for column in range(len(nodes)):
        nodes[column, slot].count, nodes[column, slot].time = UNSEEN, time
    for column in range(answers.shape[1]):
        answers[slot, column] = UNANSWERED
    state[NEXT] += 1


@kernel
def count(
    measures: Annotated[Records, MEASURE, 1],
    views: Annotated[Records, VIEW, 1],
    has_server_time: bool,
    mode: int,
    incoming: EventRing,
    amounts: Matrix,
    results: Matrix,
    events: EventRing,
    nodes: Nodes,
    answers: Matrix,
    index: Index,
    state: Ints,
    path: Ints,
) -> None:
    """Do `Store.count` for the `incoming` events. The rings and the index must have room."""
    oldest, keeps, mask = state[OLDEST], mode in (ADD, FILL), len(events) - 1
    for row, event in enumerate(incoming):
        id_hash, time = hashed(event.key, event.id), event.time
        number = same_id = find(index, id_hash, oldest)
        if same_id != NONE and not _is_same_record(
            at(events, same_id), event, has_server_time, mode
        ):
            number = find(index, _content_hash(event), oldest)
        is_retry, is_reused = number != NONE, 1.0 * (same_id != NONE)
        if is_retry:
            time, is_reused = at(events, number).time, answers[number & mask, 0]
        else:
            number = state[NEXT]
            latest = find(index, hashed(event.key, LATEST), oldest) if has_server_time else NONE
            if latest != NONE:
                time = max(time, at(events, latest).time)
        if keeps and not is_retry:
            _append(events, nodes, answers, state, event, time)
            answers[number & mask, 0] = is_reused
            state[USED_ENTRIES] += put(index, id_hash, number, oldest)
            if same_id != NONE:
                displaced = _content_hash(at(events, same_id))
                state[USED_ENTRIES] += put(index, displaced, same_id, oldest)
            if has_server_time:
                state[USED_ENTRIES] += put(index, hashed(event.key, LATEST), number, oldest)

        results[row, len(views)] = is_reused
        totalled, in_range = (NONE, 0.0), (trees.no_totals(), 0.0)
        for position in range(0 if mode == FILL else len(views)):
            view = views[position]
            value = (
                answers[number & mask, view.column] if is_retry and mode != WHAT_IF else UNANSWERED
            )
            if value == UNANSWERED:
                measure, amount = measures[view.measure], amounts[row, view.measure]
                tree, tree_hash = nodes[measure.column], hashed(event.key, measure.salt)
                if totalled != (view.measure, view.seconds):  # views often share their range
                    root, totalled = find(index, tree_hash, oldest), (view.measure, view.seconds)
                    in_range = trees.total_range(tree, root, time - view.seconds, time, number)
                value = _aggregate(
                    view, in_range, tree, index, tree_hash, amount, time, number, oldest, path
                )
            results[row, position] = value
            if keeps:
                answers[number & mask, view.column] = value

        for position in range(len(measures) if keeps else 0):
            measure, amount = measures[position], amounts[row, position]
            tree, tree_hash = nodes[measure.column], hashed(event.key, measure.salt)
            if at(tree, number).count != UNSEEN:
                continue
            at(tree, number).count = NOT_COUNTED
            if not math.isnan(amount):
                is_distinct = measure.is_distinct != 0
                _add_to_tree(tree, index, state, tree_hash, is_distinct, amount, number, path)


@kernel
def drop_oldest(
    arrived_by: float,
    at_least: int,
    salts: Words,
    events: EventRing,
    nodes: Nodes,
    index: Index,
    state: Ints,
    path: Ints,
) -> float:
    """Drop the oldest events: those that arrived by a time, and more to make up `at_least`.

    `salts` has one for each row of `nodes`. Returns the latest time among those further events.
    """
    lost_at, first = -math.inf, state[OLDEST]
    for number in range(first, state[NEXT]):
        event = at(events, number)
        if event.arrived > arrived_by:
            if number - first >= at_least:
                break
            lost_at = max(lost_at, event.time)
        for column, salt in enumerate(salts):
            if at(nodes[column], number).count > 0:
                tree_hash = hashed(event.key, salt)
                root = find(index, tree_hash, number)
                new_root = trees.remove(nodes[column], root, number, np.uint64(state[SALT]), path)
                if new_root != root:
                    put(index, tree_hash, new_root, number)
        state[OLDEST] = number + 1
    return lost_at
