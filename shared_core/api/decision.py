"""`Decision` and `Decisions`. The client imports these, so they must not import the runtime."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import LayaError

Source = Literal["model", "exact", "similar", "learned", "rule", "fallback"]

Reason = tuple[str, float]
"""A feature, or its wording in the manifest, and its contribution to the model's answer."""

ESTIMATED_REASONS = "estimated_reasons"
"""The flag of a decision whose reasons are not exact."""


class _KeywordFields(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """These follow the fields of any subclass, so that they move no positional argument."""

    unknown_rules: tuple[str, ...] = ()
    reasons: tuple[Reason, ...] = ()


class Decision(_KeywordFields, frozen=True, gc=False, omit_defaults=True):
    """The result for one record: its action, and what produced it.

    Attributes:
        id: A unique id for this decision.
        action: The chosen action. None if the record failed, or if a model of labels or scores
            leads to no action.
        labels: The output of a model of labels, otherwise None.
        scores: The output of a model of scores, otherwise None.
        confidence: The probability of the best class that the rules allow. None if the model did
            not answer.
        probabilities: The probability of every class. None if the model did not answer.
        source: What answered: the model, a cache hit ("exact", "similar" or "learned"), a rule
            or the fallback. None if the record failed.
        rung: The rung that computed the scores, or "rules" if none did.
        gated: Whether a gate chose the action.
        rules: The names of the rules that matched, in file order, and then those of the gates.
        flags: The flags that were set.
        version: The bundle's version label.
        digest: The hash of the bundle's contents.
        error: Why the record failed, or None.
        unknown_rules: The rules whose condition was unknown, because a value was missing, so that
            their `if_missing` settled them. It names at most the first 50.
        reasons: If they were asked for, the `(feature, contribution)` pairs that pushed the model
            furthest toward its answer, largest first. Empty if the model did not answer.
    """

    id: str
    action: str | None
    labels: tuple[str, ...] | None
    scores: dict[str, float] | None
    confidence: float | None
    probabilities: dict[str, float] | None
    source: Source | None
    rung: str | None
    gated: bool
    rules: tuple[str, ...]
    flags: tuple[str, ...]
    version: str
    digest: str
    error: str | None

    def to_dict(self) -> dict[str, Any]:
        """Convert the decision to plain data.

        Returns:
            A dict with one key for each field, ready to be written as JSON. As on the wire,
            `unknown_rules` and `reasons` are left out if they are empty.
        """
        fields = msgspec.structs.asdict(self)
        for name in _KeywordFields.__struct_fields__:
            if not fields[name]:
                del fields[name]
        return fields


class Decisions(Sequence[Decision]):
    """A sequence with one `Decision` for each record of a request, in the same order.

    The most used fields are also available as columns: `actions`, `sources` and `probabilities`.

    Args:
        decisions: One decision for each record.
        probabilities: The model's outputs, as `[records, classes]`.
    """

    def __init__(
        self,
        decisions: Sequence[Decision],
        probabilities: NDArray[np.float32],
        _row_errors: dict[int, LayaError] | None = None,
    ) -> None:
        self._row_errors = _row_errors or {}
        self._decisions = decisions
        self._probabilities = probabilities

    @property
    def actions(self) -> list[str | None]:
        """The action of each record, or None for a record that has no action."""
        return [decision.action for decision in self]

    @property
    def sources(self) -> list[Source | None]:
        """The source of each decision, or None for a record that failed."""
        return [decision.source for decision in self]

    @property
    def probabilities(self) -> NDArray[np.float32]:
        """The model's outputs as `[records, classes]`, with NaN where the model did not answer."""
        return self._probabilities

    def __len__(self) -> int:
        return len(self.probabilities)

    @overload
    def __getitem__(self, index: int) -> Decision: ...
    @overload
    def __getitem__(self, index: slice) -> "Decisions": ...
    def __getitem__(self, index: int | slice) -> "Decision | Decisions":
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._decision(rows)
        return Decisions([self._decision(row) for row in rows], self.probabilities[index])

    def _decision(self, row: int) -> Decision:
        return self._decisions[row]

    def _errors(self) -> dict[int, LayaError]:
        """Return the error of each failed row. Only results made by the executor have these."""
        return self._row_errors

    def _ids(self) -> Iterator[str]:
        return (decision.id for decision in self)

    def _json_members(self) -> Iterator[bytes]:
        """Yield each decision's JSON after its opening brace, so that members can go before."""
        return (msgspec.json.encode(decision)[1:] for decision in self)

    def _confidences(self) -> NDArray[np.float32]:
        return np.array([decision.confidence for decision in self], np.float32)

    def __iter__(self) -> Iterator[Decision]:
        return map(self._decision, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Decisions, (list(self), self.probabilities)

    def __repr__(self) -> str:
        return f"<{len(self)} decisions>"


def keeps_errors(errors: str) -> bool:
    """Return whether the `errors` argument of a `decide_many` method is "keep".

    Raises:
        ValueError: `errors` is neither "raise" nor "keep".
    """
    if errors not in ("raise", "keep"):
        raise ValueError(f'errors must be "raise" or "keep", not {errors!r}')
    return errors == "keep"
