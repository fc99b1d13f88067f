"""The errors that callers see. Each knows its status code on gRPC and on HTTP."""

import difflib
import re
from collections.abc import Iterable
from typing import ClassVar, TypeVar

Error = TypeVar("Error", bound="LayaError")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class LayaError(Exception):
    """The base of every error raised here. Its text begins `[ErrorName]`."""

    grpc_code: ClassVar[str] = "INTERNAL"
    http_status: int = 500
    _row: int | None = None
    """The row of the request that is at fault, if one is. `at_row` sets it."""
    _detail: str | None = None
    """The message without the row."""

    @property
    def message(self) -> str:
        """The text without its `[ErrorName]`."""
        return super().__str__()

    def __str__(self) -> str:
        return f"[{type(self).__name__}] {self.message}"


class InvalidInput(LayaError):
    """A record or a request does not fit the schema, the protocol or a limit."""

    grpc_code = "INVALID_ARGUMENT"
    http_status = 422


class RuleConflict(LayaError):
    """The rules that matched a record leave no action that can be given."""

    grpc_code = "INVALID_ARGUMENT"
    http_status = 422


class Unauthorized(LayaError):
    """The API key is absent or wrong."""

    grpc_code = "UNAUTHENTICATED"
    http_status = 401


class UnknownModel(LayaError):
    """The server holds no bundle of that name."""

    grpc_code = "NOT_FOUND"
    http_status = 404


class Overloaded(LayaError):
    """The server's queue is full."""

    grpc_code = "UNAVAILABLE"
    http_status = 503


class Unavailable(LayaError):
    """No rung could answer, or the server could not be reached."""

    grpc_code = "UNAVAILABLE"
    http_status = 503


class DeadlineExceeded(Unavailable):
    """The client's timeout passed before the answer came."""


class BundleError(LayaError):
    """A bundle cannot be loaded as it is, or with these settings."""


def at_row(error: Error, row: int) -> Error:
    """Mark an error as being about one row of a request, name the row in it, and return it."""
    error._row = row
    return at_place(error, f"row {row}")


def at_place(error: Error, place: str | None) -> Error:
    """Make an error's message begin with `place` instead of its row, or with nothing if None."""
    error._detail = error._detail or error.message
    error.args = (f"{place}: {error._detail}" if place else error._detail,)
    return error


def too_large(message: str) -> InvalidInput:
    """An `InvalidInput` for input past a size limit, which HTTP tells apart."""
    error = InvalidInput(message)
    error.http_status = 413
    return error


def overloaded(limit: int) -> Overloaded:
    return Overloaded(f"over {limit:,} records are waiting (max_queue_rows); try again")


def from_text(text: str) -> LayaError | None:
    """The error whose text this is, even where a platform has put words of its own in front."""
    sent = (InvalidInput, RuleConflict, Unauthorized, UnknownModel, Overloaded, Unavailable)
    kinds = {kind.__name__: kind for kind in sent}
    found = re.search(rf"\[({'|'.join(kinds)})\] (.*)", text, re.DOTALL)
    return kinds[found[1]](found[2]) if found else None


def show(value: object) -> str:
    """A caller's value for a message: escaped, and short whatever its size."""
    try:
        text = repr(value[:80] if isinstance(value, str | bytes | list) else value)
    except (ValueError, RecursionError):  # thousands of digits, or of levels
        return f"a huge {type(value).__name__}"
    return text if len(text) <= 60 else f"{text[:57]}..."


def printable(text: str) -> str:
    """With control codes escaped, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else the choices."""
    choices = list(known)
    if nearest := difflib.get_close_matches(word[:100], choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    more = ", ..." if len(choices) > 12 else ""
    names = (
        name if name.isprintable() and len(name) <= 60 else show(name) for name in choices[:12]
    )
    return f"expected one of: {', '.join(names)}{more}"
