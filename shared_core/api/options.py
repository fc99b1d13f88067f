"""The options that a caller may set on one request."""

from collections.abc import Callable
from typing import NamedTuple


class RequestOptions(NamedTuple):
    """Each field is also a boolean parameter of a gRPC request, under the same name."""

    partial: bool = False
    """Give a record that fails an `error`, and decide the rest, instead of failing the request."""
    explain: bool = False
    """Answer with an `Explanation` for each record."""

    @classmethod
    def read(cls, is_set: Callable[[str], bool]) -> "RequestOptions":
        """Build the options by calling `is_set` with the name of each one."""
        return cls(**{name: is_set(name) for name in cls._fields})
