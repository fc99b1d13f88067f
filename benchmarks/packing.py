"""Pack many generated models, and compare each with its original on fresh rows.

python -m benchmarks.packing [COUNT [FIRST_SEED]]
"""

import logging.handlers
import os
import sys
import tempfile
from collections import Counter
from itertools import count
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from tests import combinations


def main(trials: int = 500, first_seed: int = 0) -> None:
    log = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("laya_plugins").addHandler(log)
    totals: Counter[str] = Counter()
    for seed in count(first_seed):
        log.flush()
        with tempfile.TemporaryDirectory() as scratch:
            result = combinations.trial(
                seed, Path(scratch), lambda: [line.getMessage() for line in log.buffer]
            )
        if result is None:
            continue
        outcome = "refused" if result.refusal else "WRONG" if result.wrong else "right"
        totals.update(["tried", outcome, *filter(None, [result.rung])])
        if "after PCA" in result.refusal:
            totals["of them, trees after a matrix product"] += 1
        elif outcome != "right":
            reason = result.refusal.partition("\n")[0] or f"{result.wrong} rows"
            print(f"{outcome} {seed}: {result.description}\n    {reason}", flush=True)
        if totals["tried"] == trials:
            break
    print(dict(totals))
    sys.exit(bool(totals["WRONG"]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
