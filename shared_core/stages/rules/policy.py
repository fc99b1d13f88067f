"""The rules stage, which compiles a bundle's rules and gates, and computes each batch's masks."""

import copy
import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from shared_core.api.settings import Settings
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest import Manifest
from shared_core.bundle.provenance import Leaves
from shared_core.native.calls import Call, Scratch
from shared_core.stages.batch import NO_ACTION, Batch
from shared_core.stages.columns import BatchViews
from shared_core.stages.parse.fields import Field
from shared_core.stages.rules import kernels
from shared_core.stages.rules.compiler import TRUNCATED, Compiler, by_precedence
from shared_core.stages.rules.formatter import clauses
from shared_core.stages.rules.graph import NEVER, Condition
from shared_core.stages.rules.lists import Lists
from shared_core.stages.rules.live import LiveMatcher
from shared_core.stages.rules.live_slots import LiveSlots
from shared_core.stages.rules.problems import Problems
from shared_core.stages.rules.program import RuleProgram
from shared_core.stages.rules.reader import read_rules
from shared_core.stages.rules.spans import WindowSlots, spans_in
from shared_core.stages.rules.tree import Node, Rule

log = logging.getLogger("laya_plugins")


class Policy:
    """A bundle's compiled rules and gates."""

    def __init__(
        self, folder: Folder, manifest: Manifest, fields: Sequence[Field], settings: Settings
    ) -> None:
        self._actions, self._severity = manifest.all_actions, manifest.severity
        self._model, problems = manifest.model, Problems()
        written = read_rules(folder, manifest, settings.max_rules, problems)
        self.names = {name for rule in written for name in rule.when.names()}
        """Every name that a rule or gate reads."""
        self.spans = spans_in(self.names, manifest.windowed_features, fields)
        self.lists = Lists(folder)
        windows = WindowSlots.after(self.spans) if self.spans else None
        first_free = windows.action + 1 if windows else sum(field.width for field in fields)
        live = LiveSlots.of(written, manifest.live_lists, first_free)
        self.slots = live.columns.stop if live else first_free
        """The width of `Batch.values`."""
        for_lists = partial(
            Compiler, fields, max_depth=settings.max_condition_depth, spans=self.spans
        )
        self.new_compiler = partial(for_lists, self.lists, live=live)
        self._compile(written, problems)
        self.live = LiveMatcher(live, for_lists) if live else None
        for rule in self.never_match:
            log.warning("%s: %s can never match, and is left out", manifest.name, rule.place)

    def with_rules(self, written: Sequence[Rule]) -> "Policy":
        """Return a policy with other rules and gates, which read no new window or live list."""
        variant = copy.copy(self)
        variant._compile(written, Problems())
        return variant

    def _compile(self, written: Sequence[Rule], problems: Problems) -> None:
        rules, gates = ([r for r in written if r.is_gate == is_gate] for is_gate in (False, True))
        self.written_rules, self.written_gates = rules, gates
        """Unlike in `rules` and `gates`, those in shadow mode have their effects here."""
        self.gate_names = [gate.name or f"gate[{index}]" for index, gate in enumerate(gates)]
        compiler = self.new_compiler()
        with problems.collected():
            conditions = compiler.rules(rules)
            unknown = compiler.unknown(rules)
        with problems.collected():
            gate_conditions = compiler.gates(gates, self._model)
        problems.raise_any()
        self.unlisted_values, self.flags_read = compiler.unlisted_values, compiler.flags_read
        self.reads_truncated = TRUNCATED in self.flags_read
        checked = zip([*rules, *gates], [*conditions, *gate_conditions], strict=True)
        self.never_match: list[Rule] = [rule for rule, condition in checked if not condition.terms]

        self.unknown_groups = list(unknown.values())
        """The bits after the rules' bits each say that one group of rules, by index, is unknown."""

        # Unlisted category values and unreliable windows are flagged by generated, unnamed rules.
        flagged = compiler.built_in_flags()
        self.rules = [rule.in_effect() for rule in rules]
        self.rules += [Rule("", "", Node("constant"), flags=(flag,)) for flag in flagged]
        self.gates = [gate.in_effect() for gate in gates]
        self.conditions, self.gate_conditions = [*conditions, *flagged.values()], gate_conditions
        self.has_floors = any(rule.at_least for rule in [*self.rules, *self.gates])
        """If so, the bit after the gates' bits says that `at_least` raised the action."""
        self.gate_program = RuleProgram([*gate_conditions, *[Condition(NEVER)] * self.has_floors])
        self.program = RuleProgram([*self.conditions, *unknown])
        self._permits = np.ones((self.program.size, len(self._actions)), np.bool_)
        self._forces = np.full((self.program.size, 2), NO_ACTION, np.int64)
        for rank, index in enumerate(by_precedence(self.rules)):
            self._add_effects(index, rank)
        has_effect = np.zeros(64 * self.program.words, np.bool_)
        has_effect[: self.program.size] = ~self._permits.all(1) | (self._forces[:, 0] != NO_ACTION)
        with_effects = np.packbits(has_effect, bitorder="little").view(np.uint64)
        effects = self._permits, self._forces, with_effects, self._model.picks_one
        self._apply_effects = partial(kernels.apply_effects, *effects)

    def leaves(self) -> Leaves:
        """Return the provenance entries of the lists, rules and gates, by label."""
        entries = sorted(self.lists.entries.items())
        leaves = {f"list {name}": digest_of(sorted(set(lines.values()))) for name, lines in entries}
        for name, table in sorted(self.lists.tables.items()):
            leaves[f"table {name}"] = digest_of(sorted({row[1:] for row in table.rows}))
        leaves |= {f"rule {r.name}": clauses(r) for r in self.written_rules}
        gates = zip(self.gate_names, self.written_gates, strict=True)
        return leaves | {f"gate {name}" if g.name else name: clauses(g) for name, g in gates}

    def highest_floors(self, matched: Sequence[Rule]) -> list[Rule]:
        """Return those of some rules and gates that have the most severe `at_least`."""
        floors = [rule.at_least for rule in matched if rule.at_least]
        highest = max(floors, key=self._severity.index, default="")
        return [rule for rule in matched if rule.at_least == highest]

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
        if rule.forbid or rule.only:
            self._permits[index] = list(map(rule.permits, self._actions))
        if rule.force is not None:
            self._forces[index] = self._actions.index(rule.force), rank
