"""The student: its examples, its weights, and the background task that fits them."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shared_core.api.rungs import NO_RUNG
from shared_core.bundle.manifest import ModelSection
from shared_core.native.arrays import Flags, Ints, Matrix32, Scores
from shared_core.stages.cache.learned import student_kernels as kernels
from shared_core.stages.cache.learned.feature_kernels import (
    MAX_FEATURES,
    RECORD,
    SKETCH_WORDS,
    Hashes,
    RecordArray,
)
from shared_core.system import forks
from shared_core.system.tasks import PeriodicTask

MAX_EXAMPLES = 16_384
FEATURES_PER_EXAMPLE = 256
"""The room for features, on average. Of longer texts, fewer are kept."""
MAX_WEIGHTS = 6 << 20
MAX_TARGETS = 2 << 20
MAX_WAITING = 2048
"""More examples than this are dropped while the background task is behind."""

STEP_EXAMPLES = 32
REPLAYS = 10
"""For each new example, this many earlier ones are fitted again."""
PAUSE_SECONDS = 0.05
MAX_CPU_SHARE = 0.2

SMALLEST_PROBABILITY = 1e-9
_LINKS = {"classes": kernels.SOFTMAX, "labels": kernels.SIGMOID, "scores": kernels.IDENTITY}


class Examples(NamedTuple):
    """Records that the model has scored. The field names are stored in files."""

    records: RecordArray
    features: Hashes
    targets: Matrix32
    """The model's logits, or its raw scores."""
    rungs: Ints
    truncated: Flags

    def parts(self, size: int) -> Iterator["Examples"]:
        """Split the examples. The parts share `features`."""
        for start in range(0, len(self.records), size):
            part = slice(start, start + size)
            columns = self.targets[part], self.rungs[part], self.truncated[part]
            yield Examples(self.records[part], self.features, *columns)


class Student:
    """A linear model of another model's logits, fitted to that model's latest answers.

    A reader holds `lock`, which keeps the examples in place. Weights change without it: a
    prediction may see half of a step, which is one more error for the guard to measure.

    Args:
        key: Identifies the model and the features. Stored examples must have the same one.
        model: The model's outputs.
        size: The most examples to keep. Limits on memory may lower it.
        seed: With one, `offer` learns at once, in the caller's thread, so that runs repeat exactly.
    """

    def __init__(self, key: str, model: ModelSection, size: int, seed: int | None) -> None:
        self.key, self.identity, self.link = key, (key, size, seed), _LINKS[model.kind]
        outputs = len(model.classes)
        size = max(min(size, MAX_EXAMPLES, MAX_TARGETS // outputs), 4 * STEP_EXAMPLES)
        buckets = 1 << min((MAX_WEIGHTS // outputs).bit_length() - 1, 20)
        self.weights = np.zeros((buckets, outputs), np.float32)
        self.uses = np.zeros(kernels.USE_SLOTS + kernels.MARKER_SLOTS, np.uint16)
        self.calibration = np.array([(1, 0, 0, 0)], kernels.CALIBRATION)
        self.count = 0
        """The number of examples, which are the first rows of these arrays, oldest first."""
        self.records = np.zeros(size, RECORD)
        self.sketches = np.zeros((SKETCH_WORDS, size), np.uint64)
        self.targets, self._duals = np.zeros((2, size, outputs), np.float32)
        room = max(size * FEATURES_PER_EXAMPLE, 4 * STEP_EXAMPLES * MAX_FEATURES)
        self._features, self._feature_count = np.zeros(room, np.uint32), 0
        self.rung = NO_RUNG
        """The rung that scored the latest example."""
        self._longest_whole, self._shortest_truncated = 0, np.inf
        self.seconds = 0.0
        """The processor time that learning has taken."""

        self.lock, self._learning_lock = forks.data_lock(), forks.work_lock()
        self._random, self._is_inline = np.random.default_rng(seed), seed is not None
        self._waiting: deque[Examples] = deque()
        self._waiting_count = 0
        self._task = PeriodicTask("laya-student", self._learn_waiting, delay=PAUSE_SECONDS)

    @property
    def max_length(self) -> float:
        """Longer texts are left to the model, which alone can tell whether it truncates them."""
        return min(self._longest_whole, 0.75 * self._shortest_truncated)

    def targets_of(self, scores: Scores) -> Matrix32:
        """Return what the student learns to predict, for some of the model's scores."""
        if self.link == kernels.IDENTITY:
            return scores
        logits = np.log(np.maximum(scores, SMALLEST_PROBABILITY))
        if self.link == kernels.SIGMOID:
            return logits - np.log(np.maximum(1 - scores, 1e-7))
        return logits - logits.mean(axis=1, keepdims=True)  # type: ignore[no-any-return]

    def offer(self, examples: Examples) -> None:
        """Have some examples learned, in the background unless there is a seed."""
        if self._is_inline:
            self.learn(examples)
        elif self._waiting_count < MAX_WAITING:
            with self.lock:
                self._waiting.append(examples)
                self._waiting_count += len(examples.records)
            self._task.start()

    def learn(self, examples: Examples) -> None:
        """Add examples, and fit them now."""
        with self._learning_lock:
            start = time.thread_time()
            for part in examples.parts(STEP_EXAMPLES):
                self._fit(self._append(part))
            self.seconds += time.thread_time() - start

    def replace(self, examples: Examples) -> None:
        """Forget all examples, and learn these."""
        with self._learning_lock:
            self._forget_oldest(self.count)
        self.learn(examples)

    def examples(self) -> Examples:
        """Return a copy of what it knows, from which `learn` can make another student."""
        self._learn_waiting()
        with self._learning_lock:
            records, targets = self.records[: self.count], self.targets[: self.count]
            if self._shortest_truncated < np.inf:  # one more record, which has only a length
                records = np.append(records, np.zeros(1, RECORD))
                targets = np.pad(targets, [(0, 1), (0, 0)])
                records["length"][-1] = self._shortest_truncated
            features, rungs = (
                self._features[: self._feature_count],
                np.full(len(records), self.rung),
            )
            truncated = np.arange(len(records)) >= self.count
            return Examples(records.copy(), features.copy(), targets.copy(), rungs, truncated)

    def stats(self) -> dict[str, Any]:
        return {"examples": self.count, "learning_seconds": self.seconds}

    def _learn_waiting(self) -> float | None:
        with self.lock:
            waiting, self._waiting, self._waiting_count = self._waiting, deque(), 0
        seconds = self.seconds
        for examples in waiting:
            self.learn(examples)
        pause = (self.seconds - seconds) * (1 / MAX_CPU_SHARE - 1)
        return max(pause, PAUSE_SECONDS) if waiting else None

    def _append(self, examples: Examples) -> slice:
        """Store the examples that the model read whole, and return where they are."""
        lengths, is_truncated = examples.records["length"], examples.truncated
        self._shortest_truncated = min([self._shortest_truncated, *lengths[is_truncated].tolist()])
        usable = ~is_truncated & (examples.records["count"] > 0)
        if not len(records := examples.records[usable]):
            return slice(self.count, self.count)
        self._longest_whole = max(self._longest_whole, int(records["length"].max()))
        spans = records[["start", "count"]].tolist()
        features = np.concatenate([examples.features[start:][:count] for start, count in spans])
        while self.count + len(records) > len(self.records) or self._feature_count + len(
            features
        ) > len(self._features):
            self._forget_oldest(max(self.count // 16, 1))
        records["start"] = self._feature_count + np.cumsum(records["count"]) - records["count"]
        self._features[self._feature_count :][: len(features)] = features
        self._feature_count += len(features)
        added = slice(self.count, self.count + len(records))
        self.records[added], self.sketches[:, added] = records, records["sketch"].T
        self.targets[added], self._duals[added] = examples.targets[usable], 0
        self.rung = int(examples.rungs[usable][-1])
        return added

    def _fit(self, added: slice) -> None:
        """Fit new examples and some earlier ones, and only then show the new ones to readers."""
        weights, scratch = self.weights, np.empty((3, self.weights.shape[1]), np.float32)
        new = self.records[added], self.targets[added]
        kernels.admit(
            self.link, weights, self.uses, self.calibration, self._features, scratch, *new
        )
        indices = np.arange(added.start, added.stop)
        # Squaring favours recent examples, which have been fitted least.
        ages = self._random.random(REPLAYS * len(indices)) ** 2 * added.stop
        order = np.concatenate([indices, added.stop - 1 - ages.astype(np.int64)])
        stored = self.records, self._features, self.targets, self._duals
        kernels.fit(weights, *stored, scratch[0], order)
        self.count = added.stop

    def _forget_oldest(self, count: int) -> None:
        oldest = self.records[:count], self._features, self._duals[:count]
        kernels.forget(self.weights, self.uses, *oldest)
        freed, kept = int(self.records["count"][:count].sum()), slice(count, self.count)
        self._feature_count -= freed
        self._features[: self._feature_count] = self._features[freed:][: self._feature_count]
        with self.lock:
            self.count -= count
            for rows in (self.records, self.sketches.T, self.targets, self._duals):
                rows[: self.count] = rows[kept]
            self.records["start"] -= freed
