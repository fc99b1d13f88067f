"""Sets of numbers. Every test in a rule comes down to "this operand is in that region"."""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass

INF = math.inf


def _after(number: float) -> float:
    return math.nextafter(number, INF)


@dataclass(frozen=True, slots=True)
class Region:
    """Half-open intervals, and perhaps the missing value (NaN).

    Membership starts outside and flips at each edge: `(1, 2, 5)` is `1 <= x < 2 or x >= 5`.
    """

    edges: tuple[float, ...] = ()
    missing: bool = False

    @staticmethod
    def compared(op: str, bound: float) -> "Region":
        """The numbers `x` for which `x op bound` holds, where `op` is `<`, `<=`, `>` or `>=`."""
        edge = bound if op in ("<", ">=") else _after(bound)
        return Region((edge,) if op[0] == ">" else (-INF, edge))

    @staticmethod
    def between(low: float, high: float, missing: bool = False) -> "Region":
        return Region((low, _after(high)), missing)

    @staticmethod
    def points(numbers: Iterable[float], missing: bool = False) -> "Region":
        return Region._of(numbers, _after, missing)

    @staticmethod
    def codes(codes: Iterable[float], missing: bool = False) -> "Region":
        """Whole numbers, each owning the gap to the next, so that no gap looks like a value."""
        return Region._of(codes, lambda code: code + 1, missing)

    @staticmethod
    def _of(starts: Iterable[float], end: Callable[[float], float], missing: bool) -> "Region":
        unique = set(map(float, starts))
        return Region(tuple(sorted(unique ^ set(map(end, unique)))), missing)

    def opposite(self) -> "Region":
        """The other numbers, without the missing value."""
        return Region(self.edges[1:] if self.edges[:1] == (-INF,) else (-INF, *self.edges))

    def with_missing(self, missing: bool) -> "Region":
        return Region(self.edges, missing)

    def __bool__(self) -> bool:
        return bool(self.edges) or self.missing

    def __contains__(self, number: float) -> bool:
        return bisect_right(self.edges, number) % 2 == 1

    def __and__(self, other: "Region") -> "Region":
        return self._merge(other, operator.and_)

    def __or__(self, other: "Region") -> "Region":
        return self._merge(other, operator.or_)

    def _merge(self, other: "Region", keep: Callable[[bool, bool], bool]) -> "Region":
        edges: list[float] = []
        for edge in sorted({*self.edges, *other.edges}):
            if keep(edge in self, edge in other) != len(edges) % 2:
                edges.append(edge)
        return Region(tuple(edges), keep(self.missing, other.missing))


NUMBERS = Region((-INF,))
MISSING = Region(missing=True)
