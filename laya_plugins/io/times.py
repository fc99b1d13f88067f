"""Converting common date and time formats to ISO 8601."""

import datetime
import re

from laya_plugins.io.numbers import TO_ASCII

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:n]: index + 1 for index, name in enumerate(_MONTHS.split()) for n in (3, 4, 9)
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_DATES = [
    r"(?P<year>\d{4}) ?[-/.年] ?(?P<month>\d\d?) ?[-/.月] ?(?P<day>\d\d?)日?",
    r"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)(?P=mark) ?(?P<year>\d{4})",
    _WEEKDAY + r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ](?P<month>[a-z]+)\.?,?[- ](?P<year>\d{4})",
    _WEEKDAY + r"(?P<month>[a-z]+)\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})",
]
_CLOCK = (
    r"(?:(?:t|,? +|(?<=日))(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?"
)
_FORMATS = [re.compile(date + _CLOCK, re.ASCII) for date in _DATES]


def read_time(cell: str, order: str | None) -> str:
    """Convert a cell to ISO 8601. Text in an unknown format is returned unconverted.

    `order` is "dmy", "mdy" or `None`. Raises `ValueError` if the cell is ambiguous, as 03/04/2026
    is without an `order`.
    """
    text = cell.translate(TO_ASCII).strip()
    if re.fullmatch(r"\d{5,8}([.,]\d*)?", text):
        raise ValueError(
            f"{cell!r} is ambiguous: it could be a day count, a date or seconds; write a time as "
            "2026-01-31T09:00"
        )
    if _is_iso(text):
        return text
    match = next(filter(None, (s.fullmatch(text.lower()) for s in _FORMATS)), None)
    if match is None:
        return text
    parts = match.groupdict()
    if "first" in parts:
        day, month = _day_and_month(cell, int(parts["first"]), int(parts["second"]), order)
    else:
        name = parts["month"]
        day, month = int(parts["day"]), int(name) if name.isdigit() else _MONTH_NUMBERS.get(name, 0)
    hour, am_pm = int(parts["hour"] or 0), parts["half"]
    if am_pm and 1 <= hour <= 12:
        hour = hour % 12 + 12 * (am_pm == "pm")
    zone = "Z" if parts["zone"] in ("z", "utc", "gmt") else parts["zone"] or ""
    iso = f"{parts['year']}-{month:02}-{day:02}T{hour:02}{parts['rest'] or ':00'}{zone}"
    return iso if _is_iso(iso) else text


def _is_iso(text: str) -> bool:
    try:
        datetime.datetime.fromisoformat(text)
    except ValueError:
        return False
    return True


def _day_and_month(cell: str, first: int, second: int, order: str | None) -> tuple[int, int]:
    if order is None and first != second and max(first, second) <= 12:
        raise ValueError(
            f"{cell!r} is ambiguous; say whether the day or the month comes first, with "
            "--date-order dmy or mdy"
        )
    is_day_first = order == "dmy" if order else first > 12
    return (first, second) if is_day_first else (second, first)
