"""Times contenders in alternating rounds, so that a busy machine slows them all equally."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--work", type=Path, help="keep trained models here, for the next run")
    return parser


def run(main: Callable[[Path, Path], None]) -> None:
    """Parse the command line, and call `main(data, work)` with its two folders."""
    args = argument_parser(sys.modules[main.__module__].__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = args.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        main(args.data, work)


def rate(function: Callable, inputs: Sequence, records_each: int = 1) -> Callable[[], float]:
    """Return a round: a function that calls `function` on each input and returns records/s."""

    def run_round() -> float:
        start = time.perf_counter()
        for item in inputs:
            function(item)
        return len(inputs) * records_each / (time.perf_counter() - start)

    return run_round


def interleave(
    rounds: dict[str, Callable[[], float]], count: int = 9, pause: float = 0.2
) -> dict[str, list[float]]:
    """Run each contender's round in turn, `count` times after one warm-up, and return the rates."""

    def turn(run_round: Callable[[], float]) -> float:
        time.sleep(pause)  # the previous contender's threads keep spinning for a while
        return run_round()

    results = [
        {name: turn(contender) for name, contender in rounds.items()} for _ in range(count + 1)
    ]
    return {name: [result[name] for result in results[1:]] for name in rounds}


def report(title: str, rates: dict[str, list[float]]) -> dict[str, float]:
    """Print each contender's median rate, and its ratio to the first contender's rate.

    The ratio is shown as a median with its range over the rounds. Returns the median ratios.
    """
    print(f"\n{title}")
    baseline_rates, median_ratios = next(iter(rates.values())), {}
    for name, contender_rates in rates.items():
        ratios = [
            measured / baseline
            for measured, baseline in zip(contender_rates, baseline_rates, strict=True)
        ]
        median_rate, median_ratios[name] = (
            statistics.median(contender_rates),
            statistics.median(ratios),
        )
        print(
            f"  {name:44}{median_rate:12,.0f} /s {1e6 / median_rate:10.2f} us "
            f"{median_ratios[name]:7.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
    return median_ratios


def batches(records: Sequence, size: int) -> list:
    """Split records into batches of exactly `size`, dropping any remainder."""
    return [records[start : start + size] for start in range(0, len(records) - size + 1, size)]
