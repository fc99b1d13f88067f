"""The checks of `laya-plugins check`. Each gives `Finding`s."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    check: str
    detail: str
