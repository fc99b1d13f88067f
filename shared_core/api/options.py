"""The options that a caller may set on one request."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from shared_core.api.errors import InvalidInput, show

REPORTS = ("status", "answers")
"""For our own tools: the bundle's description, and the answers to its question."""
TRACE_HEADERS = "traceparent", "tracestate"
MAX_REQUEST_ID_CHARS = 256


class RequestOptions(NamedTuple):
    """Each field is also a parameter of a gRPC request, under the same name."""

    partial: bool = False
    """Give a record that fails an `error`, and decide the rest, instead of failing the request."""
    explain: bool = False
    """Answer with an `Explanation` for each record."""
    reasons: int = 0
    """Give each decision up to this many reasons."""
    report: str = ""
    """Fill the output `details` with something other than decisions: one of `REPORTS`."""

    @classmethod
    def read(cls, value_of: Callable[[str], object]) -> "RequestOptions":
        """Read a request's parameters. `value_of` gives None for one that is absent."""
        partial, explain, reasons, report = map(value_of, cls._fields)
        if isinstance(reasons, str) and reasons.isdecimal():
            reasons = int(reasons[:9])
        if report and report not in REPORTS:
            raise InvalidInput(f"report is {show(report)}; expected one of: {', '.join(REPORTS)}")
        flags = partial in (True, "true"), explain in (True, "true")
        return cls(*flags, reason_count(reasons or 0), str(report or ""))


class Caller(NamedTuple):
    """What a caller sent so that it can follow its request."""

    request_id: str = ""
    traceparent: str = ""
    tracestate: str = ""
    """These two are the headers of W3C Trace Context."""

    @classmethod
    def of(cls, request_id: str, headers: Mapping[str, Any]) -> "Caller":
        """`headers` has lower-case names. Only the start of a very long id is kept."""
        context = (str(headers.get(name, "")) for name in TRACE_HEADERS)
        return cls(request_id[:MAX_REQUEST_ID_CHARS], *context)


NO_CALLER = Caller()


def reason_count(value: object) -> int:
    """Return the value of the option `reasons`, or raise `InvalidInput`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**31:
        raise InvalidInput(f"reasons is {show(value)}; give how many you want, such as 4")
    return int(value)
