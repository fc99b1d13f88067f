"""What a caller gets back. The client imports this, so it stays free of the runtime."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import LayaError

Source = Literal["model", "exact", "similar", "rule", "fallback"]


class Decision(msgspec.Struct, frozen=True, gc=False):
    """The answer for one record, and why it was given."""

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
        """The decision as plain data, ready for JSON."""
        return msgspec.structs.asdict(self)


class Decisions(Sequence[Decision]):
    """The decisions for several records, in their order, with the common fields as columns."""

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
        """Each record's action; `None` where it has none."""
        return [decision.action for decision in self]

    @property
    def sources(self) -> list[Source | None]:
        """What answered each record; `None` where it failed."""
        return [decision.source for decision in self]

    @property
    def probabilities(self) -> NDArray[np.float32]:
        """`[records, classes]`, as the model gave them; NaN where it did not answer."""
        return self._probabilities

    def __len__(self) -> int:
        return len(self._probabilities)

    @overload
    def __getitem__(self, index: int) -> Decision: ...
    @overload
    def __getitem__(self, index: slice) -> "Decisions": ...
    def __getitem__(self, index: int | slice) -> "Decision | Decisions":
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._decision(rows)
        return Decisions([self._decision(row) for row in rows], self._probabilities[index])

    def _decision(self, row: int) -> Decision:
        return self._decisions[row]

    def _errors(self) -> dict[int, LayaError]:
        """The error of each row that has no answer, for answers that the executor has made."""
        return self._row_errors

    def _confidences(self) -> NDArray[np.float32]:
        return np.array([decision.confidence for decision in self], np.float32)

    def __iter__(self) -> Iterator[Decision]:
        return map(self._decision, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Decisions, (list(self), self._probabilities)

    def __repr__(self) -> str:
        return f"<{len(self)} decisions>"


def keeps_errors(errors: str) -> bool:
    """Reads the `errors` argument that every `decide_many` takes."""
    if errors not in ("raise", "keep"):
        raise ValueError(f'errors must be "raise" or "keep", not {errors!r}')
    return errors == "keep"
