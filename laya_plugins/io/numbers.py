"""Parsing spreadsheet numbers: decimal commas, thousands separators and accounting negatives."""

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
"""The words that `pandas.read_csv` reads as a missing value, even in a column of strings."""

TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: " ", 0x2212: "-"}
"""Maps full-width characters and the Unicode minus to ASCII. NFKC would also turn ² into 2."""

_NEGATIVE = re.compile(r"\( ?([\d.,][^()]*?) ?\)|([\d.,].*?) ?-")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} '’\xa0\u202f]\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def _normalize(cell: str) -> str:
    """Convert to ASCII, and rewrite the accounting negatives (12.50) and 12.50- as -12.50."""
    text = (cell if cell.isascii() else cell.translate(TO_ASCII)).strip()
    negative = text.endswith((")", "-")) and _NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark that most of the unambiguous cells use.

    If there are none, return "" (a point is likely), or `None` (either mark is likely) for a file
    whose delimiter is a semicolon.
    """
    votes = dict.fromkeys(_PATTERNS, 0)
    for cell in cells:
        matching_marks = [
            mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(_normalize(cell))
        ]
        if len(matching_marks) == 1:
            votes[matching_marks[0]] += 1
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    return None if delimiter == ";" else ""


def read_number(cell: str, mark: str | None) -> float | str | None:
    """Parse a cell. Returns a float, `None` if it is missing, or the cell if it is not a number.

    `mark` is the file's decimal mark, as `decimal_mark` returns it. Raises `ValueError` if the
    number is ambiguous, or uses the other mark.
    """
    if cell.isdigit() and cell.isascii():
        return float(cell)
    text = _normalize(cell)
    if text.lower() in NOT_AVAILABLE:
        return None
    if not mark and _AMBIGUOUS.fullmatch(text) and ("," in text or mark is None):
        raise ValueError(
            f"{cell!r} is ambiguous; give the decimal mark with --decimal , or --decimal ."
        )
    for candidate in mark or ".,":
        if _PATTERNS[candidate].fullmatch(text):
            try:
                return float(re.sub(rf"[^\deE+{candidate}-]", "", text).replace(",", "."))
            except ValueError:
                break
    if mark and _PATTERNS["," if mark == "." else "."].fullmatch(text) and text.strip(".,+-eE"):
        raise ValueError(f"{cell!r} does not fit the file's decimal mark, {mark!r}; see --decimal")
    return cell
