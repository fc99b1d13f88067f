"""Counts the fields of a serialized `ModelInferRequest`, without building them.

Two bytes on the wire can become an object of 50 bytes or more. A request within the size limit
could therefore take gigabytes to parse, and is refused first.
"""

from collections.abc import Iterator
from typing import Any

from shared_core.api.errors import InvalidInput, too_large
from shared_core.serving.limits import RequestLimits

MAX_OTHER_FIELDS = 4096
"""How many fields a request may have besides its records: names, dimensions and parameters."""

_DIMENSIONS: dict[int, Any] = {}
_SUBMESSAGES: dict[int, Any] = {5: {3: _DIMENSIONS, 5: {}}, 6: {}}
"""The fields that can hold many others, by number: `inputs` (`shape`, `contents`) and `outputs`."""

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def check_field_count(payload: bytes, limits: RequestLimits) -> None:
    """Raise `InvalidInput` if a request has more fields than any valid request needs."""
    max_records, total = limits.settings.max_records, 0
    try:
        for count in _field_counts(memoryview(payload), _SUBMESSAGES):
            if (total := total + count) > max_records + MAX_OTHER_FIELDS:
                raise too_large(
                    f"the request has over {max_records:,} records (max_records), or too many "
                    "tensors, dimensions or parameters; split it"
                )
    except LookupError:
        raise InvalidInput("the message is not a ModelInferRequest") from None


def _field_counts(message: memoryview, submessages: dict[int, Any]) -> Iterator[int]:
    position = 0
    while position < len(message):
        yield 1
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, position = _varint(message, position)
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _varint(message, position)
            position = start + length
            if submessages.get(number) is _DIMENSIONS:  # packed, at one byte or more each
                yield length
            elif number in submessages:
                yield from _field_counts(message[start:position], submessages[number])
        else:
            position += _FIXED_BYTES[wire_type]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return the integer at `start`, and the position after it."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise IndexError
