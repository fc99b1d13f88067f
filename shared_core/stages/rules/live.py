"""The live lists stage, which matches each record against the entries that were added at run time.

A rule's test of a live list holds if the list's file matches, or if the test's slot says that a
live entry does. So a change of entries compiles only these tests again, and not the rules. The
trace records the slots, which lets an audit repeat a decision however the list has changed since.
"""

import copy
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self

import numpy as np

from shared_core.api.errors import BundleError, show
from shared_core.bundle.manifest import Manifest
from shared_core.native.arrays import Matrix
from shared_core.stages.batch import Batch
from shared_core.stages.rules import formatter
from shared_core.stages.rules.compiler import Compiler
from shared_core.stages.rules.lists import Item, Lists
from shared_core.stages.rules.live_slots import LiveSlots, list_read_by
from shared_core.stages.rules.program import RuleProgram
from shared_core.stages.rules.syntax import parse_condition
from shared_core.stages.rules.tree import RuleError

log = logging.getLogger("laya_plugins")

Entries = Mapping[str, Collection[str]]


class _GivenLists(Lists):
    """Lists whose entries are given, in place of files. They have no comments."""

    def __init__(self, entries: Entries) -> None:
        self._given = entries

    def read(
        self, name: str, convert: Callable[[str], Item], expected: str = "one number"
    ) -> frozenset[Item]:
        try:
            return frozenset(map(convert, self._given.get(name, ())))
        except ValueError:
            raise RuleError(f"expected {expected}") from None


class LiveMatcher:
    """Fills a batch's `LiveSlots`.

    Args:
        slots: The tests, and their slots.
        new_compiler: Makes a compiler that knows the bundle's features, for the given lists.

    Raises:
        BundleError: A live list is tested against something other than a feature.
    """

    def __init__(self, slots: LiveSlots, new_compiler: Callable[[Lists], Compiler]) -> None:
        self.slots, self._new_compiler = slots, new_compiler
        self.labels = [formatter.condition(node) for node in slots.tests]
        self._program: RuleProgram | None = None
        self._is_unread, self._refused = False, set[tuple[str, str]]()
        self._known_matches: Matrix | None = None
        for node, label in zip(slots.tests, self.labels, strict=True):
            try:
                if node.op == "lookup()":
                    raise RuleError("a table cannot be live")
                new_compiler(_GivenLists({})).where(node, True)
            except RuleError as error:
                raise BundleError(
                    f"live_lists: in `{label}`, {error}; test a live list against a feature"
                ) from None

    def match(self, batch: Batch) -> None:
        columns = batch.values[:, self.slots.columns]
        if self._known_matches is not None:
            columns[:] = self._known_matches
            return
        program, columns[:, -1] = self._program, self._is_unread
        columns[:, :-1] = program.holds(batch)[:, : len(self.labels)] if program else 0

    def with_matches(self, matches: Matrix) -> Self:
        """Return a copy that gives known slots: one row for all records, or one for each."""
        matcher = copy.copy(self)
        matcher._known_matches = matches
        return matcher

    def matched_tests(self, batch: Batch) -> dict[int, tuple[str, ...]]:
        """Return, for each row that a live entry matched, the labels of those tests."""
        is_match = batch.values[:, self.slots.columns][:, :-1] == 1
        return {
            row: tuple(self.labels[test] for test in np.flatnonzero(is_match[row]))
            for row in np.flatnonzero(is_match.any(axis=1)).tolist()
        }

    def features_tested(self, list_name: str) -> set[str]:
        tests = (node for node in self.slots.tests if list_read_by(node) == list_name)
        return {name for node in tests for name in node.names()}

    def use(self, entries: Entries, is_unread: bool) -> None:
        """Match these entries from the next batch on. One that a test cannot read is skipped."""
        try:
            program = self._compile(self._without_refused(entries))
        except RuleError:
            for name, values in self._without_refused(entries).items():
                for entry, problem in self.problems(name, list(values)).items():
                    log.error(
                        "the live list %s has %s, which is skipped: %s", name, show(entry), problem
                    )
                    self._refused.add((name, entry))
            program = self._compile(self._without_refused(entries))
        self._program, self._is_unread = program, is_unread

    def problems(self, list_name: str, entries: Sequence[str]) -> dict[str, str]:
        """Return the entries that the list's tests cannot read, each with the reason."""
        try:
            self._compile({list_name: entries})
        except RuleError as error:
            if not (half := len(entries) // 2):
                return {entries[0]: str(error)}
            return self.problems(list_name, entries[:half]) | self.problems(
                list_name, entries[half:]
            )
        return {}

    def _without_refused(self, entries: Entries) -> Entries:
        if not self._refused:
            return entries
        return {n: [e for e in es if (n, e) not in self._refused] for n, es in entries.items()}

    def _compile(self, entries: Entries) -> RuleProgram | None:
        if not any(entries.values()):
            return None
        compiler = self._new_compiler(_GivenLists(entries))
        return RuleProgram([compiler.where(node, True) for node in self.slots.tests])


def check_live_lists(manifest: Manifest, slots: LiveSlots | None) -> None:
    """Warn of a live list that nothing reads. Raises `BundleError` if a window reads one."""
    for feature in (feature for feature in manifest.windowed_features if feature.when):
        names = map(list_read_by, parse_condition(str(feature.when)).walk())
        if name := next((name for name in names if name in manifest.live_lists), None):
            raise BundleError(
                f"feature {feature.name}: `when` reads the live list @{name}, so `backfill` could "
                "not repeat its counts; give it a list that is not in live_lists"
            )
    for name in set(manifest.live_lists).difference(slots.lists if slots else ()):
        log.warning("%s: live_lists has %r, and no rule reads @%s", manifest.name, name, name)
