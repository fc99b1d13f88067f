"""The rules stage, which compiles a bundle's rules and gates, and computes each batch's masks."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from shared_core.api.errors import BundleError, suggest
from shared_core.api.settings import Settings
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import Gate, Manifest
from shared_core.bundle.provenance import Leaves
from shared_core.native.calls import Call, Scratch
from shared_core.stages.batch import NO_ACTION, Batch
from shared_core.stages.columns import BatchViews
from shared_core.stages.parse.fields import LARGEST, Field
from shared_core.stages.rules import kernels
from shared_core.stages.rules.compiler import Compiler, by_precedence, errors_located_at
from shared_core.stages.rules.formatter import clauses
from shared_core.stages.rules.graph import Condition
from shared_core.stages.rules.lists import Lists
from shared_core.stages.rules.program import RuleProgram
from shared_core.stages.rules.spans import Span, WindowSlots, spans_in
from shared_core.stages.rules.syntax import parse_condition, parse_rules
from shared_core.stages.rules.tree import Node, Rule

log = logging.getLogger("laya_plugins")


class Policy:
    """A bundle's compiled rules and gates."""

    def __init__(
        self, folder: Folder, manifest: Manifest, fields: Sequence[Field], settings: Settings
    ) -> None:
        self._actions = manifest.all_actions
        text = folder.text(manifest.rules.path) if manifest.rules else ""
        rules = parse_rules(text, manifest.rules.path, settings.max_rules) if manifest.rules else []
        _check_names(rules)
        self.gates = [_gate_as_rule(gate, index) for index, gate in enumerate(manifest.gate)]

        self.names = {name for rule in [*rules, *self.gates] for name in rule.when.names()}
        """Every name that a rule or gate reads."""
        self.spans = spans_in(self.names, manifest.windowed_features, fields)
        _check_windows([*rules, *self.gates], manifest)

        self.lists = Lists(folder)
        self.new_compiler = partial(
            Compiler, fields, self.lists, settings.max_condition_depth, spans=self.spans
        )
        compiler = self.new_compiler()
        conditions = compiler.rules(rules)
        gate_conditions = compiler.gates(self.gates, manifest.model)
        self.unlisted_values = compiler.unlisted_values
        checked = zip([*rules, *self.gates], [*conditions, *gate_conditions], strict=True)
        self.never_match = [rule for rule, condition in checked if not condition.terms]
        for rule in self.never_match:
            log.warning("%s: %s can never match, and is left out", manifest.name, rule.place)

        unknown = compiler.unknown(rules)
        self.unknown_groups = list(unknown.values())
        """The bits after the rules' bits each say that one group of rules, by index, is unknown."""

        # Unlisted category values and unreliable windows are flagged by generated, unnamed rules.
        flagged = {f"unlisted:{f.name}": compiler.unlisted(f) for f in fields if f.listed}
        flagged |= _window_flags(compiler, self.spans) if self.spans else {}
        rules += [Rule("", "", Node("constant"), flags=(flag,)) for flag in flagged]
        conditions += flagged.values()

        self.rules, self.conditions, self.gate_conditions = rules, conditions, gate_conditions
        self.gate_program = RuleProgram(gate_conditions)
        self.program = RuleProgram([*conditions, *unknown])
        self._permits = np.ones((self.program.size, len(self._actions)), np.bool_)
        self._forces = np.full((self.program.size, 2), NO_ACTION, np.int64)
        for rank, index in enumerate(by_precedence(rules)):
            self._add_effects(index, rank)
        has_effect = np.zeros(64 * self.program.words, np.bool_)
        has_effect[: self.program.size] = ~self._permits.all(1) | (self._forces[:, 0] != NO_ACTION)
        with_effects = np.packbits(has_effect, bitorder="little").view(np.uint64)
        effects = self._permits, self._forces, with_effects, manifest.model.picks_one
        self._apply_effects = partial(kernels.apply_effects, *effects)

    def leaves(self) -> Leaves:
        """Return the provenance entries of the lists, rules and gates, by label."""
        entries = sorted(self.lists.entries.items())
        leaves = {f"list {name}": digest_of(sorted(set(lines.values()))) for name, lines in entries}
        leaves |= {f"rule {rule.name}": clauses(rule) for rule in self.rules if rule.name}
        return leaves | {f"gate[{index}]": clauses(gate) for index, gate in enumerate(self.gates)}

    def apply(self, batch: Batch) -> None:
        """Match the rules, mask the actions, and note which rows still need the model."""
        self.program.run(batch, batch.matched)
        rows = batch.row_buffer
        count = self._apply_effects(batch.matched, batch.allowed, batch.outcome, rows)
        batch.rows_to_score = rows if count == len(rows) else rows[:count]

    def calls(self, scratch: Scratch, batch: BatchViews) -> list[Call]:
        """Describe `apply`."""
        rows = batch.row_buffer
        count = Call(self._apply_effects, batch.matched, batch.allowed, batch.outcome, rows)
        batch.rows_to_score = rows.first(count)
        return [*self.program.calls(scratch, batch, batch.matched), count]

    def _add_effects(self, index: int, rank: int) -> None:
        rule = self.rules[index]

        def action_index(name: str) -> int:
            if name not in self._actions:
                remedy = suggest(name, self._actions)
                raise BundleError(f"{rule.place}: {name!r} is not an action; {remedy}")
            return self._actions.index(name)

        for name in rule.forbid:
            self._permits[index, action_index(name)] = False
        for names in rule.only:
            self._permits[index] &= np.isin(
                range(len(self._actions)), list(map(action_index, names))
            )
        if rule.force is not None:
            self._forces[index] = action_index(rule.force), rank


def _window_flags(compiler: Compiler, spans: Sequence[Span]) -> dict[str, Condition]:
    slots, flagged = WindowSlots.after(spans), {}
    for span in spans:
        flagged[f"missing:{span.name}"] = compiler.missing(span)
        within = -LARGEST, math.nextafter(span.seconds, 0)
        flagged[f"incomplete:{span.name}"] = compiler.is_between(slots.since_loss, *within)
    return flagged | {"reused_id": compiler.is_between(slots.reused_id, 1, 1)}


def _gate_as_rule(gate: Gate, index: int) -> Rule:
    place = f"{MANIFEST}: gate[{index}]"
    with errors_located_at(place):
        when = parse_condition(gate.when)
    flags = (gate.flag,) if gate.flag else ()
    return Rule("", place, when, gate.if_missing, force=gate.action, flags=flags)


def _check_names(rules: Sequence[Rule]) -> None:
    first_by_name: dict[str, Rule] = {}
    for rule in rules:
        if not rule.name or first_by_name.setdefault(rule.name, rule) is not rule:
            raise BundleError(f"{rule.place}: its name is empty or taken; give it a unique name")


def _check_windows(rules: Sequence[Rule], manifest: Manifest) -> None:
    windowed = {feature.name for feature in manifest.windowed_features if not feature.window}
    for rule in rules if windowed else ():
        for name in windowed.intersection([*rule.when.names(), *dict(rule.sets)]):
            raise BundleError(
                f"{rule.place}: {name} is a windowed feature; read it as in {name}[60m], or "
                "give it a `window`"
            )
