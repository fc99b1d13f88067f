"""Converts a decided batch to `Decision` objects, each built only when it is accessed."""

import itertools
import secrets
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from shared_core.api.decision import Decision, Decisions, Source
from shared_core.api.errors import LayaError, RuleConflict, Unavailable, at_row
from shared_core.api.rungs import NO_RUNG, RUNG_NAMES
from shared_core.bundle.manifest import Manifest
from shared_core.stages import batch as states
from shared_core.stages.batch import Batch
from shared_core.stages.rules.policy import Policy
from shared_core.stages.rules.tree import Rule
from shared_core.system import forks

_SOURCE_NAMES: dict[int, Source] = {
    states.MODEL: "model",
    states.EXACT: "exact",
    states.SIMILAR: "similar",
    states.RULE: "rule",
    states.FALLBACK: "fallback",
}
SOURCES = [_SOURCE_NAMES.get(state) for state in range(states.REFUSED + 1)]

Answer = tuple[str | None, tuple[str, ...] | None]
"""An action, and the labels if the model is a multi-label model."""


class _BatchIds:
    """The state for batch ids that are unique across processes: a random prefix and a counter."""

    def __init__(self) -> None:
        self._restart()
        forks.reset_in_child(self._restart)

    def _restart(self) -> None:
        self.process, self.counter = secrets.token_hex(8), itertools.count()


_ids = _BatchIds()


def _matched_rules(bits: bytes, rules: Sequence[Rule]) -> list[Rule]:
    matched = []
    remaining_bits = int.from_bytes(bits, "little") & ((1 << len(rules)) - 1)
    while remaining_bits:
        lowest_bit = remaining_bits & -remaining_bits
        matched.append(rules[lowest_bit.bit_length() - 1])
        remaining_bits ^= lowest_bit
    return matched


def _reasons(
    policy: Policy, rule_bits: bytes, gate_bits: bytes, action: str | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the rules that matched, and the flags that rules and gates added."""
    rules = _matched_rules(rule_bits, policy.rules)
    flags = [
        flag for rule in rules + _matched_rules(gate_bits, policy.gates) for flag in rule.flags
    ]
    flags += [f"overruled:{rule.name}" for rule in rules if rule.force not in (None, action)]
    return tuple(rule.name for rule in rules if rule.name), tuple(dict.fromkeys(flags))


class Reporter:
    """Translates the codes in a decided batch to the names of actions, classes and rules."""

    def __init__(self, manifest: Manifest, policy: Policy, digest: str) -> None:
        self.actions = [*manifest.all_actions, None]  # NO_ACTION is -1
        self._classes = manifest.model.classes
        self._kind = manifest.model.kind
        self._thresholds = manifest.model.label_thresholds
        self._version = manifest.version
        self._digest = digest
        self._rules = policy.rules
        self._span_names = [span.name for span in policy.spans]
        self._reasons = lru_cache(4096)(partial(_reasons, policy))

    def decision(self, batch: Batch, row: int, batch_id: str, row_number: int) -> Decision:
        """Build a row's `Decision`. An error names the row as `row_number`, the caller's number."""
        state, rung, gated, truncated, choice, confidence = batch.outcome.item(row)
        action = self.actions[choice]
        matched, gates = batch.matched, batch.gates
        if len(matched) == 1:  # a batch of one needs no slicing, which is slow
            [outputs] = batch.scores.tolist()
        else:
            matched, gates, outputs = matched[row], gates[row], batch.scores[row].tolist()
        rules, flags = (
            self._reasons(matched.tobytes(), gates.tobytes(), action)
            if state != states.INVALID
            else ((), ())
        )
        scored = rung != NO_RUNG
        scores = dict(zip(self._classes, outputs)) if scored else None  # noqa: B905
        are_probabilities = scored and self._kind != "scores"
        failed = state >= states.INVALID
        return Decision(
            f"{batch_id}-{row}",
            action,
            self._labels(batch, row, scores, action)
            if self._kind == "labels" and not failed
            else None,
            None if are_probabilities else scores,
            confidence if are_probabilities else None,
            scores if are_probabilities else None,
            SOURCES[state],
            RUNG_NAMES[rung] if scored or action else None,
            gated,
            rules,
            (*flags, "truncated") if truncated else flags,
            self._version,
            self._digest,
            str(at_row(self.error(batch, row), row_number)) if failed else None,
        )

    def counts(self, batch: Batch, row: int) -> dict[str, float | None]:
        """Return each window's total for a row, or `None` where the total is missing."""
        totals = batch.counts[row].tolist() if self._span_names else ()
        return {
            name: None if n != n else n for name, n in zip(self._span_names, totals, strict=True)
        }

    def answer(self, batch: Batch, row: int) -> Answer:
        """Return the action and labels of a row. The row must have an answer."""
        _, rung, _, _, choice, _ = batch.outcome.item(row)
        action = self.actions[choice]
        if self._kind != "labels":
            return action, None
        scores = dict(zip(self._classes, batch.scores[row].tolist(), strict=True))
        return action, self._labels(batch, row, None if rung == NO_RUNG else scores, action)

    def _labels(
        self, batch: Batch, row: int, scores: dict[str, float] | None, action: str | None
    ) -> tuple[str, ...]:
        if scores is None:  # a rule or a fallback gave the action
            return (str(action),)
        allowed = dict(zip(self.actions, batch.allowed[row].tolist(), strict=False))
        pairs = zip(scores.items(), self._thresholds, strict=True)
        return tuple(name for (name, p), threshold in pairs if p >= threshold and allowed[name])

    def error(self, batch: Batch, row: int) -> LayaError:
        """Return why a row has no answer. The message does not name the row; `at_row` adds that."""
        state = batch.outcome["state"][row]
        if state == states.INVALID:
            return batch.problems[row].error()
        if state == states.UNAVAILABLE:
            return Unavailable(
                "no rung of the model answered, and none of "
                "fallback_actions could be given; the server's log has the cause"
            )
        matched = _matched_rules(batch.matched[row].tobytes(), self._rules)
        masking_rules = [rule.name for rule in matched if rule.forbid or rule.only]
        allowed_actions = [
            name
            for name, is_allowed in zip(self.actions, batch.allowed[row], strict=False)
            if is_allowed
        ]
        remaining = (
            f"only {allowed_actions}, and no model, gate or fallback chose any of them"
            if allowed_actions
            else "no action"
        )
        return RuleConflict(f"the rules {masking_rules} leave {remaining}")


def next_batch_id() -> str:
    """Return a new batch id, which is unique across processes."""
    return f"{_ids.process}-{next(_ids.counter):x}"


class BatchDecisions(Decisions):
    """One caller's slice of a decided batch. `row_numbers` holds the caller's row numbers."""

    def __init__(
        self,
        reporter: Reporter,
        batch: Batch,
        batch_id: str,
        rows: slice,
        row_numbers: Sequence[int],
    ) -> None:
        self._reporter = reporter
        self._batch = batch
        self._id = batch_id
        self._rows = rows
        self._row_numbers = row_numbers
        self._probabilities = batch.scores[rows]

    @property
    def actions(self) -> list[str | None]:
        choices = self._batch.outcome["action"][self._rows].tolist()
        return list(map(self._reporter.actions.__getitem__, choices))

    @property
    def sources(self) -> list[Source | None]:
        return list(map(SOURCES.__getitem__, self._batch.outcome["state"][self._rows].tolist()))

    def _confidences(self) -> NDArray[np.float32]:
        return self._batch.outcome["confidence"][self._rows]

    def _decision(self, row: int) -> Decision:
        batch_row = self._rows.start + row
        return self._reporter.decision(self._batch, batch_row, self._id, self._row_numbers[row])

    def _errors(self) -> dict[int, LayaError]:
        return {row: self._error(row) for row in self._failed_rows()}

    def first_error(self) -> LayaError | None:
        """Return the error of the first row without an answer, or None if every row has one."""
        return next(map(self._error, self._failed_rows()), None)

    def _failed_rows(self) -> list[int]:
        if not self._batch.failures:
            return []
        return np.flatnonzero(self._batch.outcome["state"][self._rows] >= states.INVALID).tolist()

    def _error(self, row: int) -> LayaError:
        return at_row(
            self._reporter.error(self._batch, self._rows.start + row), self._row_numbers[row]
        )
