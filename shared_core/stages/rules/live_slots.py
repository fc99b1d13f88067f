"""The tests that rules make of live lists, and where a batch holds their results."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from shared_core.stages.rules.tree import Node, Rule


class LiveSlots(NamedTuple):
    """The last slots of `Batch.values`, if a bundle's rules read a live list."""

    tests: dict[Node, int]
    """For each test, such as `card in @stolen`, the slot that is 1 if a live entry matches."""
    unread: int
    """1 if the entries have not been read from Redis yet."""

    @classmethod
    def of(
        cls, rules: Iterable[Rule], live_lists: Collection[str], first: int
    ) -> "LiveSlots | None":
        nodes = (node for rule in rules if live_lists for node in rule.when.walk())
        tests = dict.fromkeys(node for node in nodes if list_read_by(node) in live_lists)
        slots = {node: slot for slot, node in enumerate(tests, first)}
        return cls(slots, first + len(tests)) if tests else None

    @property
    def columns(self) -> slice:
        return slice(self.unread - len(self.tests), self.unread + 1)

    @property
    def lists(self) -> list[str]:
        return sorted({str(list_read_by(node)) for node in self.tests})


def list_read_by(node: Node) -> str | None:
    """Return the name of the list that is one of a node's own arguments, if any is."""
    return next((arg.value for arg in node.args if arg.op == "@"), None)
