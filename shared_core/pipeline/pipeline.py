"""`Pipeline`: one loaded bundle as immutable data, and the order of its stages."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shared_core.bundle.manifest import CacheSection, Manifest
from shared_core.bundle.question import Question
from shared_core.bundle.statistics import Statistics
from shared_core.monitor.recorder import Recorder
from shared_core.native.arrays import Matrix, Rows
from shared_core.pipeline.fused import FusedStages
from shared_core.pipeline.stage import Stage
from shared_core.reasons.reasoner import Reasoner
from shared_core.stages.arbiter.arbiter import Arbiter
from shared_core.stages.arbiter.report import Reporter
from shared_core.stages.batch import INVALID, Batch, Timer
from shared_core.stages.cache.base import Cache, CacheSpec, NoCache, score_stage
from shared_core.stages.cache.factory import CacheState, open_cache
from shared_core.stages.ladder.ladder import Ladder
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.parser import Parser
from shared_core.stages.rules.live import LiveMatcher
from shared_core.stages.rules.policy import Policy
from shared_core.stages.windows.stage import Windows


def _ordered_stages(pipeline: "Pipeline") -> list[Stage]:
    """The one place that orders the stages."""
    windows, policy, ladder = pipeline.windows, pipeline.policy, pipeline.ladder
    return [
        *([Stage(Timer.RULES, windows.count)] if windows else []),
        *([Stage(Timer.RULES, pipeline.live.match)] if pipeline.live else []),
        Stage(Timer.RULES, policy.apply, policy.calls),
        *(
            [Stage(Timer.RULES, windows.withhold_from_model)]
            if windows and windows.required
            else []
        ),
        Stage(Timer.CACHE, score_stage(pipeline.cache, on_miss=ladder.score), ladder.calls),
        Stage(Timer.ARBITER, pipeline.arbiter.decide, pipeline.arbiter.calls),
    ]


class LoadedBundle(NamedTuple):
    """What was read from a bundle's folder, and the digests that identify it."""

    root: Path
    files: set[str]
    """The files that were read, relative to `root`."""
    manifest: Manifest
    statistics: Statistics | None
    question: Question | None
    leaves: dict[str, str]
    """The digest of each part of the bundle. `digest` is the root of their Merkle tree."""
    digest: str
    model_digest: str
    is_pinned: bool
    """Whether an equal `model_digest` guarantees equal scores, so that a cache may be reused."""


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Pipeline:
    """The stages of one bundle. `builder.build_pipeline` makes it, and `executor` runs it.

    It never changes, so a reload is one assignment and no batch mixes two versions.
    """

    bundle: LoadedBundle
    parser: Parser
    all_fields: Sequence[Field]
    """`fields`, and the windows that have a name, in manifest order."""
    windows: Windows | None
    live: LiveMatcher | None
    policy: Policy
    cache: Cache
    cache_spec: CacheSpec
    cache_state: CacheState | None
    ladder: Ladder
    arbiter: Arbiter
    reporter: Reporter
    reasoner: Reasoner
    recorder: Recorder
    count_tokens: Callable[[Batch], list[int]] | None
    """For a checkpoint: returns the length of each record's prompt."""
    fused: FusedStages | None = None
    """The stages as one native call, if the model is compiled. A variant has none."""
    stages: Sequence[Stage] = dataclasses.field(init=False)
    """What `executor.run_stages` calls, in order."""
    reads_raw_text: bool = dataclasses.field(init=False)
    """Whether the model reads a text with no vectoriser of ours, and so is probably slow."""

    def __post_init__(self) -> None:
        texts = (f.feature for f in self.all_fields if f.in_model and f.type == "text")
        object.__setattr__(self, "reads_raw_text", any(not text.vectorizer for text in texts))
        object.__setattr__(self, "stages", _ordered_stages(self))

    def fuse(self) -> "Pipeline":
        """Return the same pipeline, with its stages linked into one native call if they can be."""
        return dataclasses.replace(
            self, fused=FusedStages.of(self.parser, self.stages, self.cache, self.ladder)
        )

    @property
    def manifest(self) -> Manifest:
        """The bundle's `laya.toml`."""
        return self.bundle.manifest

    @property
    def fields(self) -> Sequence[Field]:
        """The features that a record holds, in manifest order."""
        return list(self.parser.fields.values())

    @property
    def width(self) -> int:
        """The number of scores that the model gives for each record."""
        return len(self.manifest.model.classes)

    def may_hang(self, rows: int) -> bool:
        """Return whether a batch of this size can wait for long, in the model or on Redis."""
        return self.ladder.may_hang(rows) or (self.windows is not None and self.windows.is_remote)

    def score_without_rules(self, batch: Batch, rows: Rows | None = None) -> None:
        """For tools: score a parsed batch's valid rows, or `rows` of a decided batch."""
        if rows is None:
            rows = np.flatnonzero(batch.outcome["state"] != INVALID)
            if self.windows:
                self.windows.read_only().count(batch)
        self.ladder.score(batch, self.windows.usable(batch, rows) if self.windows else rows)

    def replace(self, **parts: Any) -> "Pipeline":
        """Return a variant with other `parts`, as in `replace(cache=...)`. The rest is shared."""
        return dataclasses.replace(self, fused=None, **parts)

    def with_cache(self, section: CacheSection) -> "Pipeline":
        """Return a variant with a new, empty cache of the kind that `section` describes."""
        cache, state = open_cache(section, self.cache_spec)
        return self.replace(cache=cache, cache_state=state).fuse()

    def without_cache(self) -> "Pipeline":
        """Return a variant in which the model scores every record."""
        return self.with_cache(CacheSection(mode="off"))

    def dry_run(self) -> "Pipeline":
        """Return a variant without side effects: no cache, no window counted, no rung demoted."""
        windows = self.windows and self.windows.read_only()
        ladder = self.ladder.dry_run()
        return self.replace(cache=NoCache(), cache_state=None, ladder=ladder, windows=windows)

    def with_counts(self, counts: Matrix) -> "Pipeline":
        """Return a dry run for records whose window totals, `[rows, windows]`, are known."""
        return self.dry_run().replace(windows=self.windows and self.windows.with_counts(counts))

    def as_when_decided(self, batch: Batch) -> "Pipeline":
        """Return a dry run that has the windows and the live matches of a decided batch."""
        live = self.live and self.live.with_matches(batch.values[:, self.live.slots.columns])
        return self.with_counts(batch.counts).replace(live=live)
