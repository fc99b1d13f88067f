"""Tries a candidate beside the serving bundle, as a shadow or as a canary with a growing share."""

import hashlib
import logging
import random
import time
from collections import deque
from functools import partial
from typing import Any, Literal

import numpy as np

from shared_core.api.errors import BundleError, LayaError, suggest
from shared_core.api.settings import Settings
from shared_core.audit.sensitive import sensitive_names
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import RequestPart
from shared_core.pipeline.shared_windows import SharedWindows, windows_differ
from shared_core.runtime.rollouts.analysis import CanaryAnalysis
from shared_core.runtime.rollouts.fleet import Progress
from shared_core.runtime.rollouts.results import RecentResults, Tally
from shared_core.stages.ladder.base import slots_of
from shared_core.stages.parse import documents, scalars
from shared_core.stages.parse.vocabulary import trim
from shared_core.system import forks
from shared_core.system.tasks import supervisor

log = logging.getLogger("laya_plugins")

MIN_PER_STEP = Tally(compared=100, timed=20)
"""The records compared and the samples timed before each step, and so before the first one too."""
MAX_PENDING_SAMPLES = 256
MAX_SAMPLE_ROWS = 64
"""Samples and rows beyond these limits are dropped, so that comparing does not slow serving."""
SECONDS_BETWEEN_REPORTS = 60

State = Literal["shadow", "canary", "promoted", "rolled back"]


class Rollout:
    """One replica's part in a rollout: it splits the traffic, and compares samples of it.

    `RolloutCoordinator` decides the share.

    Raises:
        BundleError: The candidate has another name or other classes, or ignores live entries; or
            `canary_key` is not a feature.
    """

    def __init__(self, current: Pipeline, candidate: Pipeline, settings: Settings) -> None:
        current_manifest, candidate_manifest = current.manifest, candidate.manifest
        if (current_manifest.name, current_manifest.model.classes) != (
            candidate_manifest.name,
            candidate_manifest.model.classes,
        ):
            raise BundleError(
                f"a candidate needs the name and the classes of {current_manifest.name!r}; "
                "to change those, serve it as another bundle"
            )
        self.windows_differ = windows_differ(current, candidate)
        self.baseline, self.candidate = current, candidate
        self.id = f"{current.bundle.digest}:{candidate.bundle.digest}"
        self.is_canary = settings.rollout == "canary"
        self.progress = Progress(candidate_manifest.version)
        self.share = 0.0
        """The share of this replica's traffic that the candidate answers."""
        self.results, self.tally_of_others = RecentResults(), Tally()
        self.replicas = 1
        self.waiting_for: str | None = None
        self._settings = settings
        self._key_names = _key_features(current, settings)
        self._slots = slots_of([current.parser.fields[name] for name in self._key_names])
        self.analysis = CanaryAnalysis(current, candidate, settings.max_candidate_slowdown)
        self._samples: deque[tuple[RequestPart, list[str | None]]] = deque(
            maxlen=MAX_PENDING_SAMPLES
        )
        self._reported_at = time.monotonic()
        self.label = f"{current_manifest.name}: candidate {candidate_manifest.version}"
        self.warning = _compare_lists(current, candidate)
        if self.warning:
            log.warning("%s: %s", self.label, self.warning)
        forks.reset_in_child(self._reset_in_child)
        exposed = sensitive_names(current_manifest) - sensitive_names(candidate_manifest)
        exposed &= {feature.name for feature in candidate_manifest.features}
        self._traces_shadows = bool(current.recorder.tracer) and not exposed
        if current.recorder.tracer and exposed:
            log.warning(
                "%s does not mark %s as sensitive. Its shadow decisions are not traced, but any "
                "that it serves will have those values in clear text",
                self.label,
                ", ".join(sorted(exposed)),
            )

    def split(self, part: RequestPart) -> list[RequestPart]:
        """Give the canary its share of a request's rows, and sample some rows for comparison."""
        parts, is_promoted = [part], part.pipeline is self.candidate
        if (share := self.share) and len(part.row_numbers) and not is_promoted:
            sides: tuple[list[int], list[int]] = [], []
            for row, record in enumerate(part.records):
                sides[self._hash_fraction(record) < share].append(row)
            pairs = zip(sides, (part.pipeline, self.candidate), strict=True)
            parts = [part.take(side_rows, pipeline) for side_rows, pipeline in pairs if side_rows]
        if self.windows_differ:  # after a promotion too, or a rollback would find them incomplete
            pipelines = part.pipeline, self.baseline if is_promoted else self.candidate
            shared = SharedWindows(pipelines, part.row_numbers, part.records, part.vectors)
            for side in parts:
                side.shared_windows = shared
        if is_promoted:
            return parts
        totals = self.results.totals
        has_enough = all(totals[key] >= count for key, count in MIN_PER_STEP.items())
        rate = self._settings.shadow_share if has_enough else 1
        if rows := [row for row in range(len(part.row_numbers)) if random.random() < rate]:
            sample = part.take(rows[:MAX_SAMPLE_ROWS], part.pipeline)
            if isinstance(sample.records, list):  # the caller may change its records afterwards
                sample.records = [r.copy() if isinstance(r, dict) else r for r in sample.records]
            # Queued only once the request is answered: no row of a refused one may reach a model.
            parts[0].on_answer = partial(self._queue_sample, sample, parts)
        return parts

    def _queue_sample(self, sample: RequestPart, parts: list[RequestPart]) -> None:
        """Queue a sample, with the id of each decision that the serving bundle gave for it."""
        ids: dict[int, str] = {}
        for part in parts:
            if part.pipeline is sample.pipeline and self._traces_shadows:
                ids.update(zip(part.row_numbers, part.decisions._ids(), strict=True))
        self._samples.append((sample, list(map(ids.get, sample.row_numbers)) if ids else []))

    def compare_samples(self) -> None:
        """Decide the pending samples with both bundles."""
        for _ in range(len(samples := self._samples)):
            if supervisor.is_exiting or samples is not self._samples:
                return
            self.analysis.compare(*samples.popleft())
        now = time.monotonic()
        if self.state == "shadow" and now - self._reported_at >= SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            log.warning("%s, running as a shadow: %s", self.label, self.stats())

    def follow(self, progress: Progress, waiting_for: str | None) -> None:
        """Take up the state that the replicas share."""
        before, share = self.progress, progress.share if self.is_canary or progress.outcome else 0.0
        if progress.outcome == "rolled back" and before.outcome != "rolled back":
            log.error("%s is rolled back: %s", self.label, progress.reason)
        elif share != self.share:
            log.warning("%s now answers %.3g%% of the traffic", self.label, 100 * share)
        if progress.step != before.step:  # a step is judged on the traffic that arrives during it
            self._samples = deque(maxlen=MAX_PENDING_SAMPLES)
        self.progress, self.share = progress, share
        self.waiting_for = waiting_for if self.state == "canary" else None

    @property
    def state(self) -> State:
        return self.progress.outcome or self._settings.rollout

    def stats(self) -> dict[str, Any]:
        """Return the rollout's state and measurements as plain data."""
        return {
            "version": self.candidate.manifest.version,
            "state": self.state,
            "share": self.share,
            "reason": self.progress.reason,
            "waiting_for": self.waiting_for,
            "warning": self.warning,
            "replicas": self.replicas,
            "compared": self.results.totals["compared"],
            **self.results.measurements(),
        }

    def _reset_in_child(self) -> None:
        """The child reports as another replica, so it must not report its parent's results."""
        self.analysis.tally = Tally()

    def _hash_fraction(self, record: Any) -> float:
        """Hash a record's key to a number from 0 to 1, equal on every replica and at every step.

        The candidate answers the record if the number is below its share. A record without a usable
        key gets 1, and so stays with the serving bundle.
        """
        try:
            if isinstance(record, bytes):
                record = documents.load(record, self._settings.max_json_depth)
            if isinstance(record, np.ndarray):
                values = record[self._slots].tolist()
            else:
                key_values = (
                    value
                    for name in self._key_names
                    for value in documents.find_values(record, name)
                )
                values = [item for value in key_values for item in np.ravel(value).tolist()]
            key = "\0".join(
                _canonical_text(value) for value in values if not scalars.is_missing(value)
            )
        except (LayaError, ValueError, IndexError):  # the parser will report the invalid record
            return 1.0
        if not key:
            return 1.0
        salted = f"{self.candidate.bundle.digest}\0{key}".encode(errors="replace")
        return int.from_bytes(hashlib.blake2b(salted, digest_size=6).digest()) / 2**48


def _compare_lists(current: Pipeline, candidate: Pipeline) -> str | None:
    """Say which entries of the serving bundle's lists would not apply to a canary's records.

    Raises:
        BundleError: The candidate reads a live list's file, but not its live entries.
    """
    lacking, candidate_lists = [], candidate.policy.lists
    for name in current.policy.lists.entries:
        is_live = name in current.manifest.live_lists
        if name not in candidate_lists.entries:
            lacking.append(f"@{name}, which none of its rules reads")
        elif is_live and name not in candidate.manifest.live_lists:
            raise BundleError(
                f"@{name} is live in the serving bundle, and its entries must bind the candidate "
                "too; add it to the candidate's live_lists"
            )
        elif absent := set(current.policy.lists.values(name)) - set(candidate_lists.values(name)):
            lacking.append(f"{len(absent):,} of the entries in the file of @{name}")
    return f"it lacks {'; '.join(lacking)}" if lacking else None


def _canonical_text(value: Any) -> str:
    """Return the same text for 7, 7.0 and "7", and the same for true and 1."""
    return trim(str(int(value) if isinstance(value, bool) else value))


def _key_features(current: Pipeline, settings: Settings) -> list[str]:
    """Return the features that route a record: `canary_key`, else the first id, else all."""
    fields = current.parser.fields
    if settings.canary_key and settings.canary_key not in fields:
        hint = suggest(settings.canary_key, fields)
        raise BundleError(f"setting canary_key: no feature {settings.canary_key!r}; {hint}")
    ids = [name for name, field in fields.items() if field.type == "id"]
    return [settings.canary_key] if settings.canary_key else ids[:1] or list(fields)
