"""The parts of a trace's entries that need a stage. The trace's writer computes them."""

import contextlib
import logging
from collections.abc import Sequence

import numpy as np
from msgspec.structs import force_setattr

from shared_core.api.errors import BundleError, Unavailable
from shared_core.api.settings import Settings
from shared_core.audit.entries import Entry
from shared_core.audit.sensitive import sensitive_names
from shared_core.bundle.manifest import Manifest
from shared_core.reasons.reasoner import PRINCIPAL_REASONS, Reasoner
from shared_core.stages.arbiter.report import add_reasons
from shared_core.stages.batch import INVALID, PENDING, RULE, Batch
from shared_core.stages.ladder.ladder import Ladder
from shared_core.stages.rules.live import LiveMatcher
from shared_core.stages.windows.stage import Windows

log = logging.getLogger("laya_plugins")


class TraceDetails:
    """Adds the live matches, and what `trace_reasons` and `trace_forced_share` ask for.

    Raises:
        BundleError: Reasons are to be traced, and the bundle cannot give them.
    """

    def __init__(
        self,
        manifest: Manifest,
        reasoner: Reasoner,
        ladder: Ladder,
        windows: Windows | None,
        live: LiveMatcher | None,
        settings: Settings,
    ) -> None:
        self._live = live
        self._reasoner, self._ladder, self._windows = reasoner, ladder.dry_run(), windows
        self._classes, self._forced_share = manifest.model.classes, settings.trace_forced_share
        self._hidden = sensitive_names(manifest)
        actions, wanted = manifest.all_actions, settings.trace_reasons or ()
        self._actions = [index for index, action in enumerate(actions) if action in wanted]
        for name in set(wanted) - set(actions):  # it may be meant for the server's other bundles
            log.warning("%s: trace_reasons has %r, which is not its action", manifest.name, name)
        try:
            self._are_estimates = bool(self._actions) and reasoner.are_estimates
        except BundleError as error:
            raise BundleError(f"setting trace_reasons: {error.message}") from None

    def add(self, batch: Batch, entries: Sequence[Entry]) -> None:
        """Complete the entries of a batch's rows."""
        for row, tests in self._live.matched_tests(batch).items() if self._live else ():
            if batch.outcome["state"][row] != INVALID:
                force_setattr(entries[row], "live", tests)
        if self._actions:
            with contextlib.suppress(Unavailable):  # the decisions must be traced all the same
                self._add_reasons(batch, entries)
        if self._forced_share:
            self._score_forced_rows(batch, entries)

    def _add_reasons(self, batch: Batch, entries: Sequence[Entry]) -> None:
        rows = np.flatnonzero(np.isin(batch.outcome["action"], self._actions))
        found = self._reasoner.reasons(batch, rows, PRINCIPAL_REASONS, self._hidden)
        for row, reasons in zip(rows.tolist(), found, strict=True):
            add_reasons(entries[row], reasons, self._are_estimates)

    def _score_forced_rows(self, batch: Batch, entries: Sequence[Entry]) -> None:
        is_sampled = np.random.default_rng().random(len(batch)) < self._forced_share
        rows = np.flatnonzero(is_sampled & (batch.outcome["state"] == RULE))
        rows = self._windows.usable(batch, rows) if self._windows else rows
        forced = batch.copy(rows)
        forced.outcome["state"] = PENDING
        self._ladder.score(forced, np.arange(len(rows)))
        for index in np.flatnonzero(forced.outcome["state"] != PENDING).tolist():
            scores = dict(zip(self._classes, forced.scores[index].tolist(), strict=True))
            force_setattr(entries[rows[index]], "model_scores", scores)
