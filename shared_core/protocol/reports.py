"""Requests whose output `details` holds something other than decisions.

Through these, `status` and the proxy of `serve --on triton` reach a bundle on any platform.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.decision import Decisions
from shared_core.api.errors import InvalidInput
from shared_core.api.options import RequestOptions
from shared_core.pipeline.request import Request
from shared_core.protocol.description import describe
from shared_core.protocol.question_answer import answers_of
from shared_core.runtime.runtime import Runtime


class _Reports(Decisions):
    """Objects in the place of decisions. The other outputs are empty."""

    def __init__(self, reports: Sequence[Any]) -> None:
        super().__init__(reports, np.full((len(reports), 1), np.nan, np.float32))

    @property
    def actions(self) -> list[str | None]:
        return [None] * len(self)

    def _confidences(self) -> NDArray[np.float32]:
        return self.probabilities[:, 0]


def status_request(runtime: Runtime) -> Request:
    """Return a request that decides nothing, and is answered with the bundle's `Description`."""
    return Request(0, RequestOptions(), [], {}, report=lambda _: _Reports([describe(runtime)]))


def ask_for_answers(request: Request) -> None:
    """Have a request answered with an `Answer` for each row."""
    if request.options != RequestOptions(report=request.options.report):
        raise InvalidInput("a question's answers take no other parameter; leave those out")
    if not all(part.pipeline.bundle.question for part in request.parts):
        raise InvalidInput("this bundle has no question; leave the parameter `report` out")
    # A copy, because a reference cycle would keep a closed bundle's checkpoint in memory.
    decided = Request(request.rows, request.options, request.parts, {})
    request.report = lambda _: _Reports(answers_of(decided))
