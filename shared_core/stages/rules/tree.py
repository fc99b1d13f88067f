"""Rules as they were written, before any name is looked up."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shared_core.bundle.features import IfMissing

Constant = bool | float | str

WINDOW = r"\[([0-9]+)([smhd])\]"
"""How a name ends that reads a windowed feature."""


class RuleError(Exception):
    """A mistake in one rule or gate. Whoever catches it adds which."""


@dataclass(frozen=True, slots=True)
class Node:
    """Part of a condition.

    `op` is an operator such as "&&" or a function such as "missing()", with operands in `args`.
    Or it is a leaf, with its content in `value`: "constant", "name", "list" or "@" (a list file).
    """

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None
    depth: int = 1

    def names(self) -> Iterator[str]:
        waiting = [self]  # its depth may not have been checked yet
        while waiting:
            if (node := waiting.pop()).op == "name":
                yield node.value
            waiting += reversed(node.args)

    def constants(self) -> Iterator[Constant]:
        if self.op in ("constant", "list"):
            yield from self.value if self.op == "list" else [self.value]
        for arg in self.args:
            yield from arg.constants()


@dataclass(frozen=True, slots=True)
class Rule:
    name: str
    place: str
    """Where it was written, for messages."""
    when: Node
    if_missing: IfMissing | None = None
    priority: float = 0
    forbid: tuple[str, ...] = ()
    only: tuple[tuple[str, ...], ...] = ()
    force: str | None = None
    sets: tuple[tuple[str, Constant], ...] = ()
    flags: tuple[str, ...] = ()

    def permits(self, action: str) -> bool:
        return action not in self.forbid and all(action in names for names in self.only)
