"""Dates, times of day, weekdays, time zones, and the time between two moments."""

import datetime
import functools
import re
import zoneinfo
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from laya_plugins.sentences.grammar.base import LOOSE, form, same, terminal, words_for
from laya_plugins.sentences.grammar.terms import calculated
from laya_plugins.sentences.meanings import NO_ZONE, Literal, Predicate, applied, call, constant
from laya_plugins.sentences.parser import Parser, Refusal
from laya_plugins.sentences.source import Source
from laya_plugins.sentences.vocabulary import Term, Vocabulary
from shared_core.toolkit.rules import Node

_MONTHS = "january february march april may june july august september october november december"
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_CITIES = {"beijing": "Shanghai", "china": "Shanghai", "北京": "Shanghai", "上海": "Shanghai"}
_CITIES |= {"香港": "Hong_Kong", "台北": "Taipei", "东京": "Tokyo", "新加坡": "Singapore"}
_CITIES |= {"伦敦": "London", "柏林": "Berlin", "巴黎": "Paris", "纽约": "New_York"}
_CITIES |= {"洛杉矶": "Los_Angeles", "莫斯科": "Moscow", "悉尼": "Sydney"}
_RECORD_TIMES = ("at", "time", "timestamp", "ts", "event_time")
"""A feature with such a name is the time of the record itself, as is the time of a window."""
_DATE = re.compile(
    r"([0-9]{4}) ?[-/年] ?([0-9]{1,2}) ?[-/月] ?([0-9]{1,2})(?![0-9]|t[0-9])(?: ?[日号])?"
)
_CLOCK = re.compile(r"([0-9]{1,2}):([0-5][0-9])(?::(?:00|59))?(?![0-9:])")


@functools.cache
def _zones() -> tuple[dict[str, str], re.Pattern[str]]:
    """Return the zones by what they are called, and the pattern of a phrase that names one."""
    names = sorted(zone for zone in zoneinfo.available_timezones() if "/" in zone)
    cities = {zone.rpartition("/")[2]: zone for zone in names if not zone.startswith(("Etc", "US"))}
    by_city = {city.replace("_", " ").lower(): zone for city, zone in cities.items()}
    by_city |= {name: cities[city] for name, city in _CITIES.items()}
    by_name = {zone.lower(): zone for zone in names} | {"utc": "UTC", "gmt": "UTC"}
    word = "(?:local time|time ?zone|time|时间|时区)"
    named, city = (
        "|".join(map(re.escape, sorted(z, key=len, reverse=True))) for z in (by_name, by_city)
    )
    phrase = (
        rf"(?:\b(?:in|on|using|by) (?:the )?|按照?|以|在)? ?(?:(?:time ?zone|时区):? ?)?"
        rf"(?<![a-z_/])(?:({named})(?![a-z_/]|[+-][0-9]) ?{word}?|({city}) ?{word})"
        "(?:计算|计|为准|算)?"
    )
    return by_name | by_city, re.compile(rf"\( ?{phrase} ?\)|{phrase}")


def take_zone(source: Source) -> str | None:
    """If a sentence names one time zone, wherever that is, hide its mentions and return it."""
    zones, pattern = _zones()
    mentions = list(pattern.finditer(source.lower))
    if len(named := {zones[mention[mention.lastindex or 0]] for mention in mentions}) != 1:
        return None
    for mention in mentions:
        start, end = mention.span()
        is_between_commas = source.text[:start].rstrip()[-1:] == source.text[end : end + 1] == ","
        source.blank(start, end + is_between_commas)
    return named.pop()


@terminal
def zone(parser: Parser, start: int) -> Iterator[tuple[int, Any]]:
    zones, pattern = _zones()
    if mention := pattern.match(parser.source.lower, start):
        yield mention.end(), constant(zones[mention[mention.lastindex or 0]])


@terminal
def numeric_date(parser: Parser, start: int) -> Iterator[tuple[int, Any]]:
    if found := _DATE.match(parser.source.lower, start):
        yield found.end(), tuple(map(int, found.groups()))


@terminal
def digital_time(parser: Parser, start: int) -> Iterator[tuple[int, Any]]:
    if found := _CLOCK.match(parser.source.lower, start):
        yield found.end(), 60 * int(found[1]) + int(found[2])


for number, month in enumerate(_MONTHS.split(), 1):
    words_for("month", f"{month} | {month[:3]}", meaning=number)
for number, (day, digit) in enumerate(zip(_DAYS.split(), "一二三四五六日", strict=True), 1):
    pattern = (
        f"[a] ({day} | {day}s | {day[:3]}) | (周 | 星期 | 礼拜) ({digit}{' | 天' * (number == 7)})"
    )
    words_for("weekday", pattern, meaning=Literal(Decimal(number), "weekday"))


@form(
    "date",
    "(<day:unsigned> [st | nd | rd | th] <month:month>"
    " | <month:month> <day:unsigned> [st | nd | rd | th]) [,] <year:unsigned>",
)
def _date(year: Decimal, month: int, day: Decimal) -> Literal | None:
    try:
        return (
            Literal(datetime.date(int(year), month, int(day)), "date")
            if 1000 < year < 9999
            else None
        )
    except (ValueError, OverflowError):
        raise Refusal("there is no such date") from None


form("date", "<x:numeric_date>")(lambda x: _date(*x))


def _weekdays(*numbers: int) -> Predicate:
    return Predicate("in", tuple(Literal(Decimal(number), "weekday") for number in numbers))


words_for("days", "[<the>] (weekend | weekends) | 周末 | 双休日", meaning=_weekdays(6, 7))
words_for("days", "[a] (weekday | weekdays) | 工作日", meaning=_weekdays(1, 2, 3, 4, 5))
same("claim", "[[falls] on | at | during | over | in | 在] <x:days>")

words_for("dial", "midnight | 午夜", meaning=(0, "am"))
words_for("dial", "noon | midday | 正午", meaning=(720, "pm"))
same("minutes", "<x:digital_time>")


@form("minutes", "<hours:unsigned> (o'clock | 点 | 点钟 | 点整 | 时) [<minutes:unsigned> 分]")
def _minutes(hours: Decimal, minutes: Decimal = Decimal(0)) -> int | None:
    return int(60 * hours + minutes) if hours <= 24 and not hours % 1 else None


@form("dial", "[次日 | 第二天] [<half:half_day>] <x:minutes> | <x:minutes> <half:half_day>")
def _dial(x: int, half: str = "", said: str = "") -> tuple[int, str] | None:
    """Return minutes after midnight, and the half of the day if the sentence gives it."""
    if half and x < 780:
        if x >= 720 and re.search("上午|早", said):
            raise Refusal("12点 in the morning may be noon or midnight; write 中午12点 or 0点")
        is_late = {"pm": True, "night": 360 <= x < 720, "noon": not 600 <= x < 720}.get(half, False)
        x = x % 720 + 720 * is_late
    return (x, half) if x <= 1440 else None


@form("dial", "<x:unsigned> <half:half_day>")
def _hour_of_half_day(x: Decimal, half: str) -> tuple[int, str] | None:
    return _dial(int(60 * x), half) if x <= 12 and not x % 1 else None


same("claim", "([in | during] the night | at night | overnight | 夜间 | 深夜) [,] <x:clock_range>")
form("value", "<x:dial>")(lambda x: Literal(x[0], "clock"))


same("claim", "<x:clock_range>")


@form(
    "clock_range",
    "(between | from | 从 | 介于) <start:dial> (and | <to> | 和 | 与) <end:dial> [<span_end>]",
)
@form("clock_range", "after <start:dial> (and | but) before <end:dial>")
@form("clock_range", "<start:dial> <to> <end:dial> [<span_end>]")
@form("clock_range", "[between | from | 从] <hour:unsigned> (and | <to>) <end:dial> [<span_end>]")
def _clock_range(
    end: tuple[int, str],
    start: tuple[int, str] | None = None,
    hour: Decimal = Decimal(0),
    said: str = "",
) -> Predicate | None:
    """The half of the day may be said once, as in "1 to 5 pm" and 晚上8点到11点."""
    (first, first_half), (last, last_half) = start or (int(60 * hour), ""), end
    if not first_half and last_half not in ("", "am") and 0 < first < last - 720:
        first += 720
    elif (first, last_half) == (720, "am") and not first_half:
        first = 0
    elif last < first <= 720 and not (first_half and last_half) and said.count(":") < 2:
        raise Refusal("say am or pm for both times")
    if first_half not in ("", "am") and not last_half and 720 <= first < last + 720 <= 1440:
        last += 720
    return Predicate("between", (Literal(first, "clock"), Literal(last, "clock")))


@form("simple", "<part:time_part> of <x:atom> [<zone:zone>]")
@form("simple", "<x:named> [<zone:zone>] ['s | 的] <part:time_part>")
def _local_time(part: str, x: Term, zone: Node = NO_ZONE) -> Term | None:
    return Term(call(part, x.node, zone), part) if x.kind == "time" else None


@form("simple", "<part:time_part>", cost=LOOSE)
def _part_of_the_time(part: str, vocabulary: Vocabulary) -> Term | None:
    return _local_time(part, _the_time(vocabulary))


@form("test", "<x:predicate>", cost=LOOSE)
def _at_the_time(x: Predicate, vocabulary: Vocabulary) -> Node | None:
    """A time of day or a weekday needs no subject, if records have a time of their own."""
    if {getattr(arg, "unit", "") for arg in x.affirmed().args} not in ({"clock"}, {"weekday"}):
        return None
    return applied(_the_time(vocabulary), x, vocabulary)


def _the_time(vocabulary: Vocabulary) -> Term:
    times = [name for name, field in vocabulary.fields.items() if field.type == "time"]
    of_records = {*_RECORD_TIMES, *(window.time for window in vocabulary.windows.values())}
    if len(record_times := [name for name in times if name in of_records]) == 1:
        times = record_times
    if len(times) != 1:
        raise Refusal(f"say which time is meant: {', '.join(times) or 'the bundle has none'}")
    return vocabulary.terms[times[0]]


def _gap(later: Term, earlier: Term, has_order: bool) -> Term | None:
    if later.kind != "time" or earlier.kind != "time":
        return None
    gap = calculated("-", later, earlier)
    return gap if has_order else gap._replace(node=call("abs", gap.node))


@form("factor", "<owner>* <gap> between <x:atom> and <y:atom>")
@form("factor", "<x:atom> (与 | 和 | 跟) <y:atom> <gap_end>")
def _between(x: Term, y: Term) -> Term | None:
    return _gap(y, x, has_order=False)


@form("factor", "<y:atom> (距 | 距离 | 离) <x:atom> [<gap_end>]")
def _distance(x: Term, y: Term) -> Term | None:
    return _gap(y, x, has_order=False)


@form("factor", "<owner>* <gap> from <x:atom> (to | until) <y:atom>")
@form("factor", "[从] <x:atom> (到 | 至) <y:atom> [<gap_end>]")
def _from_to(x: Term, y: Term) -> Term | None:
    return _gap(y, x, has_order=True)


@form("test", "<x:atom> <copula> <limit:predicate> <direction:direction> <y:atom>")
@form("test", "<x:atom> <copula> [比] <y:atom> <direction:direction> [的] <limit:predicate>")
@form("test", "<y:atom> <copula> <limit:claim> <direction:ago>", cost=LOOSE)
@form("test", "<direction:away> <y:atom> <copula> <limit:predicate>", cost=LOOSE)
@form("test", "<limit:claim> <direction:direction> <y:atom>", cost=LOOSE)
@form("test", "[自] <y:atom> <direction:direction> [的] <limit:claim>", cost=LOOSE)
def _apart(
    y: Term,
    direction: str,
    limit: Predicate,
    said: str,
    vocabulary: Vocabulary,
    x: Term | None = None,
) -> Node | None:
    if y.kind != "time" or (subject := x or _the_time(vocabulary)) == y:
        return None
    later, earlier = (y, subject) if direction == "before" else (subject, y)
    gap = _gap(later, earlier, has_order=direction != "either")
    if re.search("within|内", said) and direction != "either":
        limit = (
            Predicate("between", (Literal(Decimal(0)), *limit.args)) if limit.op == "<=" else limit
        )
    return gap and applied(gap, limit, vocabulary)
