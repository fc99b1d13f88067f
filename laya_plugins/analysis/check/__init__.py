"""The checks that `laya-plugins check` runs. Each one reports its results as `Finding`s."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    check: str
    detail: str
