"""Converts the rows of a decided batch to `Decision` objects and errors."""

import secrets
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count, repeat
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import force_setattr

from shared_core.api.decision import ESTIMATED_REASONS, Decision, Reason, Source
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
    states.LEARNED: "learned",
    states.RULE: "rule",
    states.FALLBACK: "fallback",
}
SOURCES = [_SOURCE_NAMES.get(state) for state in range(states.REFUSED + 1)]

MAX_UNKNOWN_RULES = 50
"""One missing text can leave thousands of rules unknown, and a decision must stay small."""

AnyDecision = TypeVar("AnyDecision", bound=Decision)

_OUTCOME_CODES = struct.Struct("=bb??i")
"""The fields of an `OUTCOME` before its confidence."""

Answer = tuple[str | None, tuple[str, ...] | None]
"""An action, and the labels if the model is a multi-label model."""


class _BatchIds:
    """The state for batch ids that are unique across processes: a random prefix and a counter."""

    def __init__(self) -> None:
        self._restart()
        forks.reset_in_child(self._restart)

    def _restart(self) -> None:
        self.remaining = map(f"{secrets.token_hex(8)}-%x".__mod__, count())


_ids = _BatchIds()


def _set_bits(bits: bytes, first: int, count: int) -> Iterator[int]:
    """Yield the positions of the bits that are set, among `count` bits, counted from `first`."""
    remaining_bits = int.from_bytes(bits, "little") >> first & ((1 << count) - 1)
    while remaining_bits:
        lowest_bit = remaining_bits & -remaining_bits
        yield lowest_bit.bit_length() - 1
        remaining_bits ^= lowest_bit


def _matched_rules(bits: bytes, rules: Sequence[Rule]) -> list[Rule]:
    return [rules[index] for index in _set_bits(bits, 0, len(rules))]


def _was_raised(gate_bits: bytes, policy: Policy) -> bool:
    return 0 in _set_bits(gate_bits, len(policy.gates), policy.has_floors)


def _unknown_rules(bits: bytes, policy: Policy) -> tuple[str, ...]:
    groups = policy.unknown_groups
    positions = _set_bits(bits, len(policy.rules), len(groups))
    indices = sorted(index for position in positions for index in groups[position])
    return tuple(policy.rules[index].name for index in indices[:MAX_UNKNOWN_RULES])


def _with_unknown_rules(decision: AnyDecision, names: tuple[str, ...]) -> AnyDecision:
    """Set the keyword-only field afterwards, because a call with a keyword is much slower."""
    force_setattr(decision, "unknown_rules", names)
    return decision


def add_reasons(decision: Decision, reasons: tuple[Reason, ...], are_estimates: bool) -> None:
    """Complete a decision that has just been built, and that no caller has seen."""
    force_setattr(decision, "reasons", reasons)
    if reasons and are_estimates:
        force_setattr(decision, "flags", (*decision.flags, ESTIMATED_REASONS))


def _explain_codes(policy: Policy, actions: Sequence[str | None], codes: bytes) -> tuple[Any, ...]:
    """Decode a row's match bits and outcome, which few rows differ in, so the result is cached.

    Returns the action, whether there are scores, `unknown_rules`, and `source` to `flags`.
    """
    rule_bytes = 8 * policy.program.words
    state, rung, gated, truncated, choice = _OUTCOME_CODES.unpack(codes[-_OUTCOME_CODES.size :])
    action, is_scored, is_valid = actions[choice], rung != NO_RUNG, state != states.INVALID
    rules = _matched_rules(codes[:rule_bytes], policy.rules) if is_valid else []
    gates = _matched_rules(codes[rule_bytes:], policy.gates) if is_valid else []
    flags = [flag for rule in rules + gates for flag in rule.flags]
    flags += [f"overruled:{rule.name}" for rule in rules if rule.force not in (None, action)]
    if action and _was_raised(codes[rule_bytes:], policy):
        flags += [f"raised:{rule.name}" for rule in policy.highest_floors(rules + gates)]
    return (
        action,
        is_scored,
        _unknown_rules(codes[:rule_bytes], policy) if is_valid else (),
        SOURCES[state],
        RUNG_NAMES[rung] if is_scored or action else None,
        gated,
        tuple(rule.name for rule in rules + gates if rule.name),
        (*dict.fromkeys(flags), *["truncated"] * truncated),
    )


def codes_of(batch: Batch, rows: slice) -> list[bytes]:
    """Return each row's rule bits, gate bits and outcome without its confidence, as bytes."""
    outcome = batch.outcome[rows, None].view(np.uint8)[:, : _OUTCOME_CODES.size]
    joined = np.hstack(
        [batch.matched[rows].view(np.uint8), batch.gates[rows].view(np.uint8), outcome]
    )
    return joined.view(f"V{joined.shape[1]}").ravel().tolist()  # type: ignore[no-any-return]


class Reporter:
    """Translates the codes in a decided batch to the names of actions, classes and rules."""

    def __init__(self, manifest: Manifest, policy: Policy, digest: str) -> None:
        self.actions = [*manifest.all_actions, None]  # NO_ACTION is -1
        self._classes = manifest.model.classes
        self._kind = manifest.model.kind
        self.has_labels = self._kind == "labels"
        self.json_templates: dict[bytes, bytes] = {}
        self._thresholds = manifest.model.label_thresholds
        self._version = manifest.version
        self._digest = digest
        self._policy = policy
        self._span_names = [span.name for span in policy.spans]
        self._required_windows = [w.name for w in manifest.windowed_features if w.is_required]
        self._action_array = np.array(self.actions, object)
        self._explain_codes = lru_cache(4096)(partial(_explain_codes, policy, self.actions))

    def decision(self, batch: Batch, row: int, batch_id: str, row_number: int) -> Decision:
        """Build a row's `Decision`. An error names the row as `row_number`, the caller's number."""
        if batch.rows == 1 and not batch.is_copy:  # making the columns' arrays would be slow
            numbers = batch.shape.unpack_single_row(batch.memory)
            codes, confidence, outputs = numbers[0], numbers[1], numbers[2:]
        else:
            outcome, outputs = batch.outcome[row], batch.scores[row].tolist()
            bits = batch.matched[row].tobytes() + batch.gates[row].tobytes()
            codes, confidence = bits + outcome.tobytes()[: _OUTCOME_CODES.size], outcome.item()[-1]
        action, is_scored, unknown, source, rung, gated, rules, flags = self._explain_codes(codes)
        scores = dict(zip(self._classes, outputs)) if is_scored else None  # noqa: B905
        are_probabilities = is_scored and self._kind != "scores"
        decision = Decision(
            f"{batch_id}-{row}",
            action,
            self._labels(batch, row, scores, action) if self._kind == "labels" and source else None,
            None if are_probabilities else scores,
            confidence if are_probabilities else None,
            scores if are_probabilities else None,
            source,
            rung,
            gated,
            rules,
            flags,
            self._version,
            self._digest,
            None if source else str(at_row(self.error(batch, row), row_number)),
        )
        return _with_unknown_rules(decision, unknown) if unknown else decision

    def decisions(
        self,
        kind: type[AnyDecision],
        batch: Batch,
        rows: slice,
        ids: Iterable[str],
        *later_fields: Iterable[Any],
    ) -> Iterator[AnyDecision]:
        """Build what `decision` gives for many rows. `later_fields` start with `error`."""
        explained = map(self._explain_codes, codes_of(batch, rows))
        actions, are_scored, unknown, sources, *reasons = zip(*explained, strict=True)
        scores: list[Any] = list(
            map(dict, map(zip, repeat(self._classes), batch.scores[rows].tolist()))
        )
        confidences = batch.outcome["confidence"][rows].tolist()
        for row in np.flatnonzero(np.logical_not(are_scored)).tolist():
            scores[row] = confidences[row] = None
        labels: Iterable[Any] = repeat(None)
        if self._kind == "labels":
            by_row = zip(range(rows.start, rows.stop), scores, actions, sources, strict=True)
            labels = [
                source and self._labels(batch, row, outputs, action)
                for row, outputs, action, source in by_row
            ]
        outputs = [repeat(None), confidences, scores]
        if self._kind == "scores":
            outputs = [scores, repeat(None), repeat(None)]
        bundle = repeat(self._version), repeat(self._digest)
        built = map(kind, ids, actions, labels, *outputs, sources, *reasons, *bundle, *later_fields)
        return map(_with_unknown_rules, built, unknown) if any(unknown) else built

    def action_names(self, batch: Batch, first_row: int, rows: int) -> list[str | None]:
        """Return the actions of `rows` adjacent rows."""
        if batch.rows == rows == 1 and not batch.is_copy:
            return [self.actions[batch.shape.unpack_single_action(batch.memory)[0]]]
        choices = batch.outcome["action"][first_row : first_row + rows]
        return self._action_array.take(choices).tolist()  # type: ignore[no-any-return]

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
            counts = self.counts(batch, row)
            if missing := [name for name in self._required_windows if counts[name] is None]:
                return Unavailable(
                    f"the model needs the window {missing[0]}, which is missing, and none of "
                    "fallback_actions could be given"
                )
            return Unavailable(
                "no rung of the model answered, and none of "
                "fallback_actions could be given; the server's log has the cause"
            )
        policy, gate_bits = self._policy, batch.gates[row].tobytes()
        matched = _matched_rules(batch.matched[row].tobytes(), policy.rules)
        masking_rules = [rule.name for rule in matched if rule.forbid or rule.only]
        if _was_raised(gate_bits, policy):
            floor = policy.highest_floors(matched + _matched_rules(gate_bits, policy.gates))[0]
            return RuleConflict(
                f"{floor.name} asks for at least {floor.at_least}, "
                f"and the rules {masking_rules} leave no such action"
            )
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
    return next(_ids.remaining)
