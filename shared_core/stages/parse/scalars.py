"""Defines which values are missing, and converts values to numbers, bools, times and names.

Each `to_` function raises `ValueError` or `TypeError` for a value that it does not accept.
"""

import datetime
import math
import numbers
import uuid
from decimal import Decimal

import numpy as np

_BOOL_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def is_missing(value: object) -> bool:
    """Return whether a value is `None`, a blank string, NaN, or a NumPy or pandas missing value."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    if isinstance(value, np.datetime64):
        return bool(np.isnat(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def to_number(value: object) -> float:
    """Convert a real number, a `Decimal` or a numeric string to a float. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real | Decimal):
        raise TypeError
    if isinstance(value, str) and "_" in value:  # `float` would accept "1_000"
        raise ValueError
    try:
        return float(value)
    except OverflowError:
        raise ValueError from None


def to_bool(value: object) -> bool:
    """Convert a bool, 1 or 0, or "true", "false", "yes" or "no" in any case, to a bool."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    truth = _BOOL_WORDS.get(to_name(value).strip().lower().removesuffix(".0"))
    if truth is None:
        raise ValueError
    return truth


def to_time(value: object) -> datetime.datetime | float:
    """Convert a value to a datetime, or else to a number whose unit the caller knows."""
    if isinstance(value, str):
        if len(value) == 8 and value.isdigit():  # 20260131 is a date, and not a moment in 1970
            return datetime.datetime.fromisoformat(value)
        try:
            return to_number(value)
        except ValueError:
            return datetime.datetime.fromisoformat(value.strip())
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime.combine(value, datetime.time())
    return to_number(value)


def to_seconds(value: object) -> float:
    """Convert a time to seconds since the Unix epoch. A time without an offset is in UTC."""
    time = to_time(value)
    if isinstance(time, datetime.datetime):
        return (time if time.tzinfo else time.replace(tzinfo=datetime.UTC)).timestamp()
    return time


def to_name(value: object) -> str:
    """Return a string unchanged or a number as its digits, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, str):
        return str.__str__(value)  # gives the plain string for a subclass, such as an enum
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(int(value))
    number = to_number(value)
    if not math.isfinite(number):
        raise ValueError
    return str(int(number)) if number.is_integer() else str(number)
