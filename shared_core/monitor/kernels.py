"""Adding a batch to the counts. These keep the GIL, which makes each of them atomic.

A histogram is `[3, buckets]`: each bucket's count, its sum, and its upper bound. `stages` is
`[3, STAGES]`: each stage's seconds, its overruns, and its budget.
"""

from typing import Final

import numpy as np

from shared_core.native.arrays import Bits, IntMatrix, Ints, Matrix
from shared_core.native.jit import ONE, atomic_kernel, inline, lowest_bit
from shared_core.stages.batch import FALLBACK, MODEL, Outcomes

# In the order of `settings.STAGES`.
QUEUE: Final = 0
PARSE: Final = 1
RULES: Final = 2
CACHE: Final = 3
LADDER: Final = 4
ARBITER: Final = 5


@inline
def _observe(histogram: Matrix, value: float) -> None:
    bucket = 0
    while value > histogram[2, bucket]:
        bucket += 1
    histogram[0, bucket] += 1
    histogram[1, bucket] += value


@inline
def _spend(stages: Matrix, stage: int, seconds: float) -> None:
    stages[0, stage] += seconds
    stages[1, stage] += seconds > stages[2, stage]


@atomic_kernel
def count_request(latencies: Matrix, stages: Matrix, seconds: float, waited: float) -> None:
    _observe(latencies, seconds)
    _spend(stages, QUEUE, waited)


@atomic_kernel
def count_batch(
    latencies: Matrix,
    stages: Matrix,
    sizes: Matrix,
    outcomes: IntMatrix,
    matches: Ints,
    outcome: Outcomes,
    matched: Bits,
    is_request: bool,
    parse_seconds: float,
    model_seconds: float,
    started: float,
    ruled: float,
    scored: float,
    decided: float,
) -> None:
    """`outcomes` is `[states, actions + 1]`, with no action last. `matches` has each bit's count.

    The last four are the moments between the stages. A batch that `is_request` is also that.
    """
    for row, result in enumerate(outcome):
        outcomes[result.state, result.action] += 1
        for word in range(matched.shape[1] if MODEL <= result.state <= FALLBACK else 0):
            bits = matched[row, word]
            while bits:
                matches[np.uint64(word * 64 + lowest_bit(bits))] += 1
                bits &= bits - ONE
    _observe(sizes, float(len(outcome)))
    _spend(stages, PARSE, parse_seconds)
    _spend(stages, RULES, ruled - started)
    _spend(stages, CACHE, max(scored - ruled - model_seconds, 0.0))
    _spend(stages, LADDER, model_seconds)
    _spend(stages, ARBITER, decided - scored)
    if is_request:
        _observe(latencies, parse_seconds + decided - started)


@atomic_kernel
def keep_rows(
    ring: Matrix, slots: Ints, kept: Ints, values: Matrix, outcome: Outcomes, first: int, step: int
) -> int:
    """Copy the `slots` and then the action of every `step`th row that was answered. Counts them.

    They go to the start of the next rows of `ring`. `kept[0]` counts all that ever have.
    """
    before: int = kept[0]
    for row in range(first, len(outcome), step):
        if MODEL <= outcome[row].state <= FALLBACK:
            target = ring[kept[0] % len(ring)]
            for column, slot in enumerate(slots):
                target[column] = values[row, slot]
            target[len(slots)] = outcome[row].action
            kept[0] += 1
    return int(kept[0] - before)
