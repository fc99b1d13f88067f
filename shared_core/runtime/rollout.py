"""A candidate beside the bundle that serves: in its shadow, or as a canary on the way up."""

import hashlib
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from shared_core.api.errors import BundleError, LayaError, suggest
from shared_core.api.settings import Settings
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import RequestPart
from shared_core.runtime.canary import CanaryAnalysis
from shared_core.stages.ladder.base import slots_of
from shared_core.stages.parse import documents, scalars
from shared_core.stages.parse.vocabulary import trim
from shared_core.system.tasks import supervisor

log = logging.getLogger("laya_plugins")

FEWEST_RECORDS = 100
"""To be compared before each step, and so before the candidate answers any caller."""
MOST_SAMPLES = 256
MOST_SAMPLE_ROWS = 64
"""Waiting to be compared, and in each. More are dropped: comparing must not slow the serving."""
SECONDS_BETWEEN_REPORTS = 60

State = Literal["shadow", "canary", "promoted", "rolled back"]


class Rollout:
    def __init__(
        self,
        current: Pipeline,
        candidate: Pipeline,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        ours, theirs = current.manifest, candidate.manifest
        if (ours.name, ours.model.classes) != (theirs.name, theirs.model.classes):
            raise BundleError(
                f"a candidate needs the name and the classes of {ours.name!r}; "
                "to change those, serve it as another bundle"
            )
        read = [{span.feature for span in own.policy.spans} for own in (current, candidate)]
        if settings.rollout == "canary" and (differing := read[0] ^ read[1]):
            raise BundleError(
                f"the window {min(own.name for own in differing)} differs between the two, so each "
                "would count only its share of the records; reload instead of a canary"
            )
        self.candidate = candidate
        self.state: State = settings.rollout
        self.share = 0.0
        """Of the traffic, that the candidate answers."""
        self._settings, self._clock = settings, clock
        self._key = _key(current, settings)
        self._slots = slots_of([current.parser.fields[name] for name in self._key])
        self._analysis = CanaryAnalysis(current, candidate)
        self._samples: deque[RequestPart] = deque(maxlen=MOST_SAMPLES)
        self._steps = iter(settings.canary_steps)
        self._step_ends, self._enough = clock(), FEWEST_RECORDS
        self._reported_at = clock()
        self._reason: str | None = None
        self._title = f"{ours.name}: candidate {theirs.version}"

    def split(self, part: RequestPart) -> list[RequestPart]:
        """Give the canary its share of a request's rows."""
        parts = [part]
        if (share := self.share) and len(part.numbers):
            sides: tuple[list[int], list[int]] = [], []
            for row, record in enumerate(part.records):
                sides[self._place(record) < share].append(row)
            pairs = zip(sides, (part.pipeline, self.candidate), strict=True)
            parts = [part.take(own, pipeline) for own, pipeline in pairs if own]
        rate = 1 if self._analysis.compared < FEWEST_RECORDS else self._settings.shadow_share
        if rows := [row for row in range(len(part.numbers)) if random.random() < rate]:
            sample = part.take(rows[:MOST_SAMPLE_ROWS], part.pipeline)
            if isinstance(sample.records, list):  # the caller may change its records afterwards
                sample.records = [r.copy() if isinstance(r, dict) else r for r in sample.records]
            # No row of a request that is refused may reach a model.
            parts[0].on_answer = partial(self._samples.append, sample)
        return parts

    def advance(self) -> None:
        """Compare the samples that wait, and move on or back as the evidence says."""
        for _ in range(len(self._samples)):
            if supervisor.is_exiting:
                return
            self._analysis.compare(self._samples.popleft())
        now = self._clock()
        if self.state == "shadow" and now - self._reported_at >= SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            log.warning("%s, in the shadow: %s", self._title, self.stats())
        if self.state != "canary" or self._analysis.compared < FEWEST_RECORDS:
            return
        if reason := self._analysis.breach(self._settings, doubt=3):
            self.state, self.share, self._reason = "rolled back", 0.0, reason
            log.error("%s is rolled back: %s", self._title, reason)
        elif (
            now >= self._step_ends
            and self._analysis.compared >= self._enough
            and not self._analysis.breach(self._settings, doubt=0)
        ):
            self.share = next(self._steps, 1.0)
            self._samples.clear()  # a step is passed only on traffic that came during it
            self._step_ends = now + self._settings.canary_hold_seconds
            self._enough = self._analysis.compared + FEWEST_RECORDS
            self.state = "promoted" if self.share == 1 else "canary"
            log.warning("%s now answers %.3g%% of the traffic", self._title, 100 * self.share)

    def stats(self) -> dict[str, Any]:
        return {
            "version": self.candidate.manifest.version,
            "state": self.state,
            "share": self.share,
            "reason": self._reason,
            "compared": self._analysis.compared,
            **self._analysis.figures(),
        }

    def _place(self, record: Any) -> float:
        """From 0 to 1, by a record's key: the same on every replica, and at every step."""
        try:
            if isinstance(record, bytes):
                record = documents.load(record, self._settings.max_json_depth)
            if isinstance(record, np.ndarray):
                values = record[self._slots].tolist()
            else:
                found = (value for name in self._key for value in documents.reach(record, name))
                values = [item for value in found for item in np.ravel(value).tolist()]
            key = "\0".join(_plain(value) for value in values if not scalars.is_missing(value))
        except (LayaError, ValueError, IndexError):  # the parser will say what is wrong with it
            return 1.0
        if not key:
            return 1.0
        salted = f"{self.candidate.bundle.digest}\0{key}".encode(errors="replace")
        return int.from_bytes(hashlib.blake2b(salted, digest_size=6).digest()) / 2**48


def _plain(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", and for true and 1."""
    return trim(str(int(value) if isinstance(value, bool) else value))


def _key(current: Pipeline, settings: Settings) -> list[str]:
    """The features that settle a record's side: `canary_key`, else the first id, else all."""
    fields = current.parser.fields
    if settings.canary_key and settings.canary_key not in fields:
        remedy = suggest(settings.canary_key, fields)
        raise BundleError(f"setting canary_key: no feature {settings.canary_key!r}; {remedy}")
    ids = [name for name, field in fields.items() if field.type == "id"]
    return [settings.canary_key] if settings.canary_key else ids[:1] or list(fields)
