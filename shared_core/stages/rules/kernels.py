"""Running a compiled program over a batch, and turning the matches into masks."""

import math
import sys
from typing import Final

import numpy as np

from shared_core.api.rungs import NO_RUNG
from shared_core.native.arrays import Bits, Floats, IntMatrix, Ints, Mask, Matrix, Rows, Words
from shared_core.native.intrinsics import pick
from shared_core.native.jit import ONE, has_bit, inline, kernel, lowest_bit, set_bit
from shared_core.stages.batch import NO_ACTION, PENDING, RULE, Outcomes

# An instruction is `[op, a, b, c, d]`. Those that give a number put it in the register that has
# the instruction's own index, and NaN stands for missing.
FEATURE: Final = 0  # values[row, a]
PROBE: Final = 1  # probes[row, a], unless register b or c is missing
SIGNAL: Final = 2  # signals[row, a]
CONSTANT: Final = 3  # numbers[a]
ADD: Final = 4  # these five work on registers a and b
SUBTRACT: Final = 5
MULTIPLY: Final = 6
DIVIDE: Final = 7
COMPARE: Final = 8  # -1, 0 or 1
PICK: Final = 9  # numbers[c + i] for the first i < b whose condition, links[a + i], matched
# These three decide a block of terms at once, with a bit for each.
BEGIN: Final = 10  # start with a terms, all true
TEST: Final = 11  # find register a among the c edges at numbers[b]; AND that row of bitsets[d:]
FINISH: Final = 12  # each term i that is still true matches its condition, links[a + i]

FEW_EDGES: Final = 12
LARGEST: Final = sys.float_info.max


@inline
def _calculate(op: int, x: float, y: float) -> float:
    if math.isnan(x) or math.isnan(y) or (op == DIVIDE and y == 0):
        return math.nan
    if op == COMPARE:
        return 1.0 if x > y else -1.0 if x < y else 0.0
    result = x + y if op == ADD else x - y if op == SUBTRACT else x * y if op == MULTIPLY else x / y
    # With no infinity, no overflow can make an unknown that the rule did not provide for.
    return min(max(result, -LARGEST), LARGEST)


@inline
def _find_pieces(numbers: Floats, first: int, count: int, values: Floats, pieces: Words) -> None:
    """For each value: 0 if it is missing, else 1 + how many of the edges are at or below it."""
    if count <= FEW_EDGES and len(values) >= FEW_EDGES:  # try each edge on all values in parallel
        for lane in range(len(values)):
            pieces[lane] = values[lane] == values[lane]
        for edge in numbers[first : first + count]:
            for lane in range(len(values)):
                pieces[lane] += np.uint64(edge <= values[lane])
        return
    for lane in range(len(values)):
        value, at, left = values[lane], np.uint64(first), np.uint64(count)
        while left > ONE:
            half = left >> ONE
            at = pick(numbers[at + half - ONE] <= value, at + half, at)
            left -= half
        below = at - np.uint64(first) + np.uint64(numbers[at] <= value)
        pieces[lane] = below + np.uint64(value == value)


@kernel
def match(
    code: IntMatrix,
    numbers: Floats,
    bitsets: Words,
    links: Ints,
    values: Matrix,
    probes: Matrix,
    signals: Matrix,
    registers: Matrix,
    terms: Bits,
    matched: Bits,
) -> None:
    """Run `code`, which is `[instructions, 5]`, on each row of `values`, `probes` and `signals`.

    `matched`, `[rows, words]`, gets a bit for each condition that holds. `numbers`, `bitsets` and
    `links` are flat pools that instructions point into. `registers` and `terms` are scratch, with
    a column for each *lane*: each instruction is run on that many rows before the next.
    """
    words, pieces = 0, terms[-1]
    for row in range(len(matched)):
        for word in range(matched.shape[1]):
            matched[row, word] = 0
    for start in range(0, len(values), max(terms.shape[1], 1)):
        lanes = min(terms.shape[1], len(values) - start)
        for at in range(len(code)):
            op, a, b, c, out = code[at, 0], code[at, 1], code[at, 2], code[at, 3], registers[at]
            if op == TEST:
                _find_pieces(numbers, b, c, registers[a, :lanes], pieces)
                for word in range(words):
                    table, own = bitsets[code[at, 4] + word :], terms[word]
                    for lane in range(lanes):
                        own[lane] &= table[pieces[lane] * np.uint64(words)]
            elif op == FEATURE:
                for lane in range(lanes):
                    out[lane] = values[np.uint64(start + lane), np.uint64(a)]
            elif op == BEGIN:
                words = (a + 63) >> 6
                for word in range(words):
                    for lane in range(lanes):
                        terms[word, lane] = ~np.uint64(0) >> np.uint64(max(word * 64 + 64 - a, 0))
            elif op == FINISH:
                for word in range(words):
                    for lane in range(lanes):
                        bits = terms[word, lane]
                        while bits:
                            set_bit(matched, start + lane, links[a + word * 64 + lowest_bit(bits)])
                            bits &= bits - ONE
            elif op == PROBE:
                for lane in range(lanes):
                    absent = math.isnan(registers[b, lane]) or math.isnan(registers[c, lane])
                    out[lane] = math.nan if absent else probes[start + lane, a]
            elif op == SIGNAL:
                for lane in range(lanes):
                    out[lane] = signals[start + lane, a]
            elif op == CONSTANT:
                for lane in range(lanes):
                    out[lane] = numbers[a]
            elif op == PICK:
                for lane in range(lanes):
                    out[lane] = math.nan
                    for choice in range(b):
                        if has_bit(matched, start + lane, links[a + choice]):
                            out[lane] = numbers[c + choice]
                            break
            else:
                for lane in range(lanes):
                    out[lane] = _calculate(op, registers[a, lane], registers[b, lane])


@kernel
def constrain(
    permits: Mask,
    forces: IntMatrix,
    picks_one: bool,
    matched: Bits,
    allowed: Mask,
    outcome: Outcomes,
    pending: Rows,
) -> int:
    """Fill the masks, answer the rows that rules settle alone, and list those left for the model.

    `permits` is `[conditions, actions]`: what each allows when it matches. `forces` is
    `[conditions, 2]`: the forced action or `NO_ACTION`, and its rank, lowest first. `matched` is
    `[rows, words]`. Unless the model `picks_one` action, the last one left settles nothing.
    Writes `allowed`, `[rows, actions]`, and `pending`, and returns its length.
    """
    count = 0
    actions = allowed.shape[1]
    for row in range(len(outcome)):
        outcome[row].action, outcome[row].rung, outcome[row].gated = NO_ACTION, NO_RUNG, False
        outcome[row].truncated = False
        if outcome[row].state != PENDING:
            continue
        for action in range(actions):
            allowed[row, action] = True
        for word in range(matched.shape[1]):
            bits = matched[row, word]
            while bits:
                rule = word * 64 + lowest_bit(bits)
                bits &= bits - ONE
                for action in range(actions):
                    if not permits[np.uint64(rule), action]:
                        allowed[row, action] = False

        answer, best_rank = NO_ACTION, len(forces)
        for word in range(matched.shape[1]):
            bits = matched[row, word]
            while bits:
                rule = word * 64 + lowest_bit(bits)
                bits &= bits - ONE
                action, rank = forces[rule, 0], forces[rule, 1]
                if action != NO_ACTION and rank < best_rank and allowed[row, action]:
                    answer, best_rank = action, rank

        left, last = 0, NO_ACTION
        for action in range(actions):
            if allowed[row, action]:
                left, last = left + 1, action
        if answer != NO_ACTION or (picks_one and left == 1):
            outcome[row].state = RULE
            outcome[row].action = answer if answer != NO_ACTION else last
        elif left or not picks_one:
            pending[count] = row
            count += 1
    return count
