"""The AND-OR graph that conditions compile to.

Its leaves are *operands*: numbers that are computed once for each record, however many rules read
them. A *formula* is an OR of terms, and a *term* is an AND of tests of the form "this operand is in
that region". There is no NOT and no third truth value, because both are folded into the regions.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shared_core.stages.rules.kernels import PICK
from shared_core.stages.rules.region import Region

MAX_TERMS = 64
"""If an AND would expand to more terms than this, one part is hoisted into its own operand."""

MAX_EDGES = 256
"""A region with more edges (from a long list) is tested once, instead of in each rule's table."""


@dataclass(frozen=True, eq=False, slots=True)
class Operand:
    """A number computed for each record. `op` is an opcode from `kernels`."""

    op: int
    args: tuple[Any, ...]
    domain: Region
    """Every value that the operand can take."""
    stage: int
    """How many rounds of conditions must be evaluated before the operand is known."""


Term = dict[Operand, Region]
Formula = Sequence[Term]

ALWAYS: Formula = ({},)
NEVER: Formula = ()


class Condition:
    """A formula whose result is stored, as one bit for each record."""

    def __init__(self, formula: Formula) -> None:
        self.terms = formula
        self.stage = max((operand.stage for term in formula for operand in term), default=0)


class ConditionGraph:
    """Builds operands and formulas. Equal operands are shared, so each is computed only once."""

    def __init__(self) -> None:
        self._operands: dict[Hashable, Operand] = {}
        self._hoisted: dict[Hashable, Operand] = {}

    def operand(self, op: int, args: tuple[Hashable, ...], domain: Region) -> Operand:
        """Return the operand for an opcode and its arguments, creating it on first use."""
        if (op, args) not in self._operands:
            stage = max((arg.stage for arg in args if isinstance(arg, Operand)), default=0)
            self._operands[op, args] = Operand(op, args, domain, stage)
        return self._operands[op, args]

    def pick(self, choices: Sequence[tuple[Condition, float]]) -> Operand:
        """Return an operand with the value of the first true condition, or missing if none is."""
        satisfiable = tuple(choice for choice in choices if choice[0].terms)
        stage = 1 + max((condition.stage for condition, _ in satisfiable), default=0)
        return Operand(
            PICK, satisfiable, Region.points((value for _, value in satisfiable), True), stage
        )

    def test(self, operand: Operand, region: Region) -> Formula:
        """Return the formula for "`operand` is in `region`", simplified if it is constant."""
        possible = region & operand.domain
        if not possible:
            return NEVER
        if possible == operand.domain:
            return ALWAYS
        formula = ({operand: region},)
        return self._hoist(formula) if len(region.edges) > MAX_EDGES else formula

    def any_of(self, formulas: Iterable[Formula]) -> Formula:
        """Return the OR of the formulas, without duplicate terms."""
        terms: dict[Hashable, Term] = {}
        for term in (term for formula in formulas for term in formula):
            if not term:
                return ALWAYS
            terms[frozenset(term.items())] = term
        return tuple(terms.values())

    def all_of(self, formulas: Iterable[Formula]) -> Formula:
        """Return the AND of the formulas, expanded to an OR of terms."""
        result = ALWAYS
        for formula in formulas:
            if len(result) * len(formula) > MAX_TERMS:
                formula = self._hoist(formula)
            joined = (intersect_terms(left, right) for left in result for right in formula)
            result = tuple(term for term in joined if term is not None)
        return result

    def _hoist(self, formula: Formula) -> Formula:
        """Replace a formula with a single test of an operand that holds the formula's result."""
        if (key := key_of(formula)) not in self._hoisted:
            self._hoisted[key] = self.pick([(Condition(formula), 1.0)])
        return ({self._hoisted[key]: Region.points([1.0])},)


def key_of(formula: Formula) -> Hashable:
    """Return a value that is equal for formulas that have the same terms."""
    return frozenset(frozenset(term.items()) for term in formula)


def intersect_terms(left: Term, right: Term) -> Term | None:
    """Return the AND of two terms, or `None` if no record can satisfy it."""
    term = left | right
    for operand in left.keys() & right.keys():
        term[operand] = left[operand] & right[operand]
        if not term[operand] & operand.domain:
            return None
    return term
