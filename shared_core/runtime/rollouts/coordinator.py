"""Keeps one replica in step with the others. There is no leader: any replica may take a step."""

import logging
import os
import secrets
import socket

from shared_core.api.settings import Settings
from shared_core.pipeline.pipeline import Pipeline
from shared_core.runtime.rollouts.fleet import (
    ABANDONED_SECONDS,
    Fleet,
    FleetState,
    Progress,
    Replica,
    candidate_of,
)
from shared_core.runtime.rollouts.results import Tally
from shared_core.runtime.rollouts.rollout import MIN_PER_STEP, Rollout
from shared_core.system import forks
from shared_core.system.shared_hash import MemoryHash

log = logging.getLogger("laya_plugins")

SETTLE_SECONDS = 2.0
"""After a start or an outage, the time that the other replicas get to report before any step."""


class RolloutCoordinator:
    """Reports this replica's results, takes a step if one is due, and follows the shared state.

    Args:
        fleet: The state in Redis. Without one, each rollout has a state of its own in memory.
        settings: The steps and the limits.
    """

    def __init__(self, fleet: Fleet | None, settings: Settings) -> None:
        self.is_shared, self._settings = fleet is not None, settings
        self.fleet = fleet or Fleet(MemoryHash())
        self._known: dict[str, Progress] = {}
        """What is written again if Redis loses it: this replica's rollout, and all rollbacks."""
        self._missed_promotion: str | None = None
        self._reset()
        forks.reset_in_child(self._reset)

    def _reset(self) -> None:
        self._name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        self._in_contact_since: float | None = None

    def forget_unless_shared(self) -> None:
        """Let a runtime without Redis try the same candidate again."""
        if not self.is_shared:
            self.fleet, self._known = Fleet(MemoryHash()), {}

    def leave(self) -> None:
        self.fleet.leave(self._name)

    def sync(self, serving: Pipeline, rollout: Rollout | None) -> None:
        """Report to the other replicas, and bring `rollout` to the state that they share."""
        tally = rollout.analysis.tally if rollout else Tally()
        state = self.fleet.report(self._name, self._report(serving, rollout), tally)
        if not (state := state and self._restore_lost_progress(state)):
            self._in_contact_since = None
            if rollout:
                self._hold(rollout, tally)
            return
        if self._in_contact_since is None:
            self._in_contact_since = state.now
        seconds_in_contact = state.now - self._in_contact_since
        self._known = {r: p for r, p in state.progress.items() if p.outcome == "rolled back"}
        if rollout:
            is_settled = not self.is_shared or seconds_in_contact >= SETTLE_SECONDS
            self._advance(rollout, tally, state, is_settled)
        self._warn_of_missed_promotion(serving, rollout.id if rollout else None, state)
        if seconds_in_contact > ABANDONED_SECONDS:
            self.fleet.delete(state.abandoned_fields())

    def _report(self, serving: Pipeline, rollout: Rollout | None) -> Replica:
        served = serving.bundle.digest, serving.manifest.version
        if not rollout:
            return Replica(*served)
        return Replica(*served, rollout.id, rollout.is_canary, rollout.waiting_for, rollout.warning)

    def _restore_lost_progress(self, state: FleetState) -> FleetState | None:
        for rollout_id, known in self._known.items():
            stored = state.progress.get(rollout_id)
            is_lost = stored is None or stored.revision < known.revision
            if is_lost or (stored and known.outcome == "rolled back" != stored.outcome):
                if not (saved := self.fleet.save(state, rollout_id, known)):
                    return None
                state = saved
        return state

    def _hold(self, rollout: Rollout, tally: Tally) -> None:
        """Stay at the current step. A canary that is clearly bad loses this replica's traffic."""
        rollout.results.add_reading(rollout.tally_of_others + tally)
        rollout.waiting_for = "Redis"
        if rollout.share and (reason := self._reason_to_roll_back(rollout, rollout.progress)):
            rollout.share = 0.0
            log.error("%s gets no traffic here until Redis is back: %s", rollout.label, reason)

    def _advance(self, rollout: Rollout, tally: Tally, state: FleetState, is_settled: bool) -> None:
        stored = state.progress.get(rollout.id)
        if not (stored and stored.outcome):
            stored = state.rollback_of(candidate_of(rollout.id)) or stored
        progress = stored or Progress(rollout.candidate.manifest.version)
        rollout.tally_of_others = state.tally(rollout.id, without=self._name)
        if not rollout.results.totals:  # a replica that joins judges the current step alone
            rollout.results.add_reading(Tally(progress.tally_before_step))
        rollout.results.add_reading(rollout.tally_of_others + tally)

        obstacle = self._obstacle(rollout, progress, state, is_settled)
        proposed = progress
        # A replica with another bundle than the rest must not rule the candidate out for all.
        may_judge = progress.share or not state.lacking(rollout.id)
        if may_judge and (reason := self._reason_to_roll_back(rollout, progress)):
            proposed = progress.revised(outcome="rolled back", share=0.0, reason=reason)
        elif not progress.outcome and not obstacle:
            proposed = self._next_step(progress, rollout.results.totals, state.now)
        elif is_settled and rollout.results.totals["timed"] < _timed_before(progress):
            proposed = progress.revised(tally_before_step={})  # Redis has lost results
        if proposed is not stored and (saved := self.fleet.save(state, rollout.id, proposed)):
            # This is another replica's progress, if that one saved first.
            progress = saved.progress.get(rollout.id, progress)
        self._known[rollout.id] = progress
        rollout.replicas = len(state.replicas) - len(state.lacking(rollout.id))
        rollout.follow(progress, obstacle)

    def _reason_to_roll_back(self, rollout: Rollout, progress: Progress) -> str | None:
        results = rollout.results
        is_judged = rollout.is_canary and results.totals["compared"] >= MIN_PER_STEP["compared"]
        if progress.outcome or not is_judged:
            return None
        return results.exceeded_limit(self._settings, standard_errors=3)

    def _obstacle(
        self, rollout: Rollout, progress: Progress, state: FleetState, is_settled: bool
    ) -> str | None:
        """Say what the next step is waiting for, if anything."""
        shadows = [name for name, replica in state.replicas.items() if not replica.is_canary]
        in_step = rollout.results.totals - Tally(progress.tally_before_step)
        step_ends_at = progress.step_began_at + self._settings.canary_hold_seconds
        if progress.is_paused:
            return "an operator to resume it"
        if lacking := state.lacking(rollout.id):
            return f"{_some_of(lacking)} to load the same bundle and candidate"
        if shadows:
            return f"the setting rollout to be canary on {_some_of(shadows)}"
        if not is_settled:
            return "the other replicas to report"
        if not in_step >= MIN_PER_STEP:
            return "more comparisons"
        if exceeded := rollout.results.exceeded_limit(self._settings, standard_errors=0):
            return f"better results ({exceeded})"
        return "the step's time to pass" if progress.step and state.now < step_ends_at else None

    def _next_step(self, progress: Progress, totals: Tally, now: float) -> Progress:
        share = min(self._settings.canary_steps[progress.step :], default=1.0)
        return progress.revised(
            outcome="promoted" if share == 1 else None,
            step=progress.step + 1,
            share=share,
            step_began_at=now,
            tally_before_step=dict(totals),
        )

    def _warn_of_missed_promotion(
        self, serving: Pipeline, local_rollout_id: str | None, state: FleetState
    ) -> None:
        for rollout_id, progress in state.served_promotions().items():
            is_behind = (
                rollout_id.startswith(serving.bundle.digest) and rollout_id != local_rollout_id
            )
            if is_behind and rollout_id != self._missed_promotion:
                self._missed_promotion = rollout_id
                log.error(
                    "%s: the other replicas have promoted version %s, and this one still serves "
                    "%s; give it that version as its bundle or its candidate",
                    serving.manifest.name,
                    progress.version,
                    serving.manifest.version,
                )


def _timed_before(progress: Progress) -> int:
    return progress.tally_before_step.get("timed", 0)


def _some_of(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
