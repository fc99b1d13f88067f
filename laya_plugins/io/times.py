"""Times as people and spreadsheets write them, read as ISO 8601."""

import datetime
import re

from laya_plugins.io.numbers import NARROW

_MONTHS = "january february march april may june july august september october november december"
_MONTH = {name[:n]: at + 1 for at, name in enumerate(_MONTHS.split()) for n in (3, 4, 9)}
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
_SPELLINGS = [re.compile(date + _CLOCK, re.ASCII) for date in _DATES]


def read_time(cell: str, order: str | None) -> str:
    """A cell as ISO 8601, or as it is if it is in no spelling that we know.

    Raises `ValueError` for one that reads two ways, unless `order` says whether the day is first.
    """
    text = cell.translate(NARROW).strip()
    if re.fullmatch(r"\d{5,8}([.,]\d*)?", text):
        raise ValueError(
            f"{cell!r} may be days, a date or seconds; write a time as 2026-01-31T09:00"
        )
    if _is_iso(text):
        return text
    found = next(filter(None, (s.fullmatch(text.lower()) for s in _SPELLINGS)), None)
    if found is None:
        return text
    parts = found.groupdict()
    if "first" in parts:
        day, month = _day_and_month(cell, int(parts["first"]), int(parts["second"]), order)
    else:
        name = parts["month"]
        day, month = int(parts["day"]), int(name) if name.isdigit() else _MONTH.get(name, 0)
    hour, half = int(parts["hour"] or 0), parts["half"]
    if half and 1 <= hour <= 12:
        hour = hour % 12 + 12 * (half == "pm")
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
            f"{cell!r} reads two ways; say which comes first, with --date-order dmy or mdy"
        )
    is_day_first = order == "dmy" if order else first > 12
    return (first, second) if is_day_first else (second, first)
