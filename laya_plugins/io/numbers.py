"""Numbers as spreadsheets write them: with a decimal comma, grouped, or with the sign moved."""

import re
from collections.abc import Iterable

NOT_AVAILABLE = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n"])
MISSING_TO_PANDAS = frozenset(
    [
        "",
        "NA",
        "N/A",
        "n/a",
        "#N/A",
        "#N/A N/A",
        "#NA",
        "<NA>",
        "NULL",
        "null",
        "None",
        "NaN",
        "nan",
    ]
)
"""The words that `pandas.read_csv` takes for a missing value, even among strings."""

NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: " ", 0x2212: "-"}
"""Translates full-width forms, and the minus sign, to ASCII. NFKC would make ² a digit."""

_NEGATIVE = re.compile(r"\( ?([\d.,][^()]*?) ?\)|([\d.,].*?) ?-")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} '’\xa0\u202f]\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def _plain(cell: str) -> str:
    """In ASCII, with any minus in front: accounts write -12.50 as (12.50), or as 12.50-."""
    text = (cell if cell.isascii() else cell.translate(NARROW)).strip()
    negative = text.endswith((")", "-")) and _NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark that a file's numbers show, or that its delimiter implies, or `None`."""
    votes = dict.fromkeys(_PATTERNS, 0)
    for cell in cells:
        fitting = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(_plain(cell))]
        if len(fitting) == 1:
            votes[fitting[0]] += 1
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    return None if delimiter == ";" else ""


def read_number(cell: str, mark: str | None) -> float | str | None:
    """The number, or `None` for missing, or the cell itself if it is neither.

    `mark` is "" if the file has shown none but a point is what to expect, and `None` if either is.
    Raises `ValueError` for a number that reads two ways.
    """
    if cell.isdigit() and cell.isascii():
        return float(cell)
    text = _plain(cell)
    if text.lower() in NOT_AVAILABLE:
        return None
    if not mark and _EITHER.fullmatch(text) and ("," in text or mark is None):
        raise ValueError(f"{cell!r} reads two ways; settle it with --decimal , or --decimal .")
    for tried in mark or ".,":
        if _PATTERNS[tried].fullmatch(text):
            try:
                return float(re.sub(rf"[^\deE+{tried}-]", "", text).replace(",", "."))
            except ValueError:
                break
    if mark and _PATTERNS["," if mark == "." else "."].fullmatch(text) and text.strip(".,+-eE"):
        raise ValueError(f"{cell!r} does not fit the file's decimal mark, {mark!r}; see --decimal")
    return cell
