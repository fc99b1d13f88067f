"""Hit rate and disagreement on public streams, in batches of 32, over 20 seeds."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import streams
from benchmarks.measure import run
from shared_core.api.settings import Settings
from shared_core.bundle.manifest import CacheSection
from shared_core.pipeline.builder import build_pipeline
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.resources import SharedResources
from shared_core.stages.batch import MODEL
from shared_core.stages.cache.learned.suggester import examples_of

SEEDS = range(20)
BATCH = 32
WINDOW = 1000


@functools.lru_cache(1)
def _load(folder: Path) -> Pipeline:
    return build_pipeline(folder, SharedResources.offline(Settings()))


class Replay:
    """Replays traffic through a cache. Precomputed scores stand in for the model.

    `taught` is records and their scores, which a student learns first.
    """

    def __init__(
        self, folder: Path, traffic: pd.DataFrame, scores: np.ndarray, taught: tuple | None = None
    ) -> None:
        self._pipeline, self._taught = _load(folder), taught
        self._batch = self._pipeline.parser.many(traffic)
        self._pipeline.policy.apply(self._batch)
        assert len(self._batch.rows_to_score) == len(traffic)
        self._start, self._scores = self._batch.outcome.copy(), scores

    def __call__(self, **cache_options: object) -> tuple[np.ndarray, np.ndarray]:
        """Return two boolean arrays: which records were hits, and which got another action."""
        section = CacheSection(**{"mode": "similar", "bypass": "never", "seed": 0} | cache_options)
        pipeline, batch = self._pipeline.with_cache(section), self._batch
        if self._taught:
            known, student = pipeline.parser.many(self._taught[0]), pipeline.cache_state.student
            pipeline.policy.apply(known)
            known.scores[:], known.outcome["state"], rows = (
                self._taught[1],
                MODEL,
                known.rows_to_score,
            )
            student.learn(
                examples_of(student, known, rows, pipeline.cache_spec.hasher()(known, rows))
            )
        batch.outcome[:] = self._start
        for start in range(0, len(batch), BATCH):

            def model(part, rows, start=start):
                part.scores[rows], part.outcome["state"][rows] = self._scores[rows + start], MODEL

            part = batch.part(slice(start, start + BATCH))
            pipeline.cache.fill(part, np.arange(len(part)), model)
        changed = batch.scores.argmax(axis=1) != self._scores.argmax(axis=1)
        return batch.outcome["state"] != MODEL, changed


def budgets(name: str, replay: Replay) -> None:
    print(f"\n{name}\n  exact only        {replay(mode='exact')[0].mean():6.1%}")
    hits, changed = replay(max_disagreement="off")
    print(f"  fixed thresholds  {hits.mean():6.1%} at {changed.mean():.3%}")
    for budget in (0.001, 0.005) if name in streams.TABLES else (0.005,):
        for mode in ("similar", "learned") if name in streams.TABLES else ("similar",):
            runs = [replay(mode=mode, max_disagreement=budget, seed=seed) for seed in SEEDS]
            hits, changed = np.mean(runs, axis=2).T
            print(
                f"  {mode} {budget:.1%}      {np.median(hits):6.1%} at {np.median(changed):.3%}, "
                f"worst {changed.max():.3%}, kept in {sum(changed <= budget)} of {len(SEEDS)}",
                flush=True,
            )


def abrupt_shift(folder: Path, traffic: pd.DataFrame, scores: np.ndarray) -> None:
    """Simulate a sudden shift: the model's most confident half of the records comes first."""
    uncertainty = 1 - scores.max(axis=1)
    order = np.argsort(uncertainty > np.median(uncertainty), kind="stable")
    replay, half = Replay(folder, traffic.iloc[order], scores[order]), len(order) // 2
    for budget in (0.001, 0.005):
        changed = np.array([replay(max_disagreement=budget, seed=seed)[1] for seed in SEEDS])
        windows = np.array(
            [np.convolve(seed_changes, np.ones(WINDOW), "valid") for seed_changes in changed]
        )
        # The first window after the shift whose mean over the seeds is within the budget.
        recovered = int(np.argmax(windows.mean(axis=0)[half:] <= budget * WINDOW))
        print(
            f"  sorted, {budget:.1%}: worst {WINDOW:,}: {np.median(windows.max(axis=1)):.0f} "
            f"changed (of all seeds, {windows.max():.0f}); within budget after {recovered:,}; "
            f"whole stream kept in {sum(changed.mean(axis=1) <= budget)} of {len(SEEDS)}",
            flush=True,
        )


def main(data: Path, work: Path) -> None:
    for name in (*streams.TABLES, *streams.TEXTS):
        parts = streams.stream(data, work, name)
        budgets(name, Replay(*parts))
        if name in streams.TABLES:
            abrupt_shift(*parts)


if __name__ == "__main__":
    run(main)
