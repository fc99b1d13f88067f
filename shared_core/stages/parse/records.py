"""Reads records (mappings, or JSON as bytes) into rows of cells.

Most records are decoded by msgspec, in C, into a struct built from the schema. A record that does
not fit the struct (because of a numeric string, a NumPy scalar or a mistake) is read again in
Python. That slow path defines what is valid, and produces the error messages.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from shared_core.api.errors import InvalidInput, show
from shared_core.stages.batch import Problem
from shared_core.stages.parse import documents, scalars
from shared_core.stages.parse.fields import NAN, Field, PastLimitError

Cells = tuple[Any, ...]

# Lone surrogates raise UnicodeError, which is a ValueError like msgspec's own errors.
_DECODE_ERRORS = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)


class _StructDecoder:
    """A msgspec decoder for records whose dotted names are either all flat or all nested."""

    def __init__(self, fields: Sequence[Field], *, nest: bool) -> None:
        names = {field.name for field in fields}
        paths = {tuple(f.name.split(".")) if nest else (f.name,): f for f in fields}
        # A record that also spells a name another way must fail to decode, so that the slow path
        # can detect conflicting values.
        parents = {parent for name in names for parent in documents.parents(name)}
        attributes: dict[Field, str] = {}
        self.struct = self._define(paths, () if nest else parents - names, "", attributes)
        self.decode = msgspec.json.Decoder(self.struct).decode
        self._convert_all = _list_converter(self.struct)
        self.cells: Callable[[Any], Cells] = msgspec.structs.astuple
        if parents:
            # attrgetter returns a tuple only for several names, so add one more and drop it.
            getter = attrgetter(*(attributes[field] for field in fields), "__class__")
            self.cells = lambda struct: getter(struct)[:-1]

    @classmethod
    def _define(
        cls,
        paths: dict[tuple[str, ...], Field],
        forbidden: Iterable[str],
        prefix: str,
        attributes: dict[Field, str],
    ) -> Any:
        members: dict[str, tuple[str, Any, Any]] = {}
        for head in dict.fromkeys(path[0] for path in paths):
            attribute = f"a{len(members)}"
            if field := paths.get((head,)):
                attributes[field] = prefix + attribute
                members[head] = (
                    attribute,
                    field.decode_type | None,
                    NAN if field.cell_is_number else None,
                )
            else:
                child_paths = {path[1:]: f for path, f in paths.items() if path[0] == head}
                inner = cls._define(child_paths, (), f"{prefix}{attribute}.", attributes)
                members[head] = (attribute, inner, inner())
        dotted_keys = {".".join(path[:end]) for path in paths for end in range(2, len(path) + 1)}
        for key in {*forbidden, *dotted_keys}:
            members[key] = (f"a{len(members)}", None, None)
        keys = {member[0]: key for key, member in members.items()}
        return msgspec.defstruct("Record", members.values(), rename=keys, frozen=True, gc=False)

    def read(self, records: Sequence[Any], as_json: bool) -> list[Cells]:
        if as_json:
            return list(map(self.cells, map(self.decode, records)))
        return list(map(self.cells, self._convert_all(records)))


def _list_converter(item_type: Any) -> Callable[[Any], Any]:
    """Return a function that converts a list. In a struct, msgspec analyses its type only once."""
    holder = msgspec.defstruct("Holder", [("items", list[item_type])], array_like=True)
    return lambda items: msgspec.convert((items,), holder).items  # type: ignore[attr-defined]


class ColumnReader:
    """Reads the values of one field, as `RecordReader` would read each of them in a record."""

    def __init__(self, field: Field) -> None:
        self._field, self._convert = field, _list_converter(field.decode_type | None)

    def read(self, values: list[Any]) -> list[Any]:
        """Return a cell for each value, or raise `InvalidInput`."""
        try:
            return self._convert(values)  # type: ignore[no-any-return]
        except (*_DECODE_ERRORS, TypeError):
            return [_clean(self._field, value) for value in values]


class RecordReader:
    """Reads records for one schema."""

    def __init__(self, fields: Sequence[Field], max_json_depth: int) -> None:
        self._fields = fields
        self._max_depth = max_json_depth
        self._decoders = []
        self._names = names = {field.name for field in fields}
        parents = {parent for name in names for parent in documents.parents(name)}
        # msgspec cannot name a member with these characters.
        if not any(char in '"\\' or char < " " for name in names for char in name):
            if parents and not parents & names:
                self._decoders.append(_StructDecoder(fields, nest=True))
            self._decoders.append(_StructDecoder(fields, nest=False))

    def read(self, records: Sequence[Any]) -> tuple[list[Cells], dict[int, Problem]]:
        """Return each record's cells, and the problem of each row that could not be read."""
        if (rows := self._read_typed(records)) is not None:
            return rows, {}
        rows, problems = [], {}
        for row, record in enumerate(records):
            typed = self._read_typed([record]) if len(records) > 1 else None
            try:
                rows.append(typed[0] if typed else self._read_in_python(record))
            except InvalidInput as error:
                rows.append(self._id_cells(record))
                problems[row] = Problem(error.message, past_limit=error.http_status == 413)
        return rows, problems

    def _id_cells(self, record: Any) -> Cells:
        """Return cells that hold only a record's ids, so that an invalid record can be traced."""
        cells: list[Any] = [None] * len(self._fields)
        with contextlib.suppress(InvalidInput):
            for field in (field for field in self._fields if field.type == "id"):
                record = (
                    documents.load(record, self._max_depth) if type(record) is bytes else record
                )
                cells[field.index] = (
                    self._cell(field, record) if isinstance(record, Mapping) else None
                )
        return tuple(cells)

    def read_typed_one(self, record: Any) -> Cells | None:
        """Return a mapping's cells if it already has the schema's types, or else None."""
        for decoder in self._decoders:
            try:
                return decoder.cells(msgspec.convert(record, decoder.struct))
            except _DECODE_ERRORS:
                continue
        return None

    def _read_typed(self, records: Sequence[Any]) -> list[Cells] | None:
        as_json = bool(records) and type(records[0]) is bytes
        for decoder in self._decoders:
            try:
                if as_json and documents.is_any_too_deep(records, self._max_depth):
                    return None
                return decoder.read(records, as_json)
            except (*_DECODE_ERRORS, TypeError, AttributeError, LookupError):  # mixed record types
                continue
        return None

    def _read_in_python(self, record: Any) -> Cells:
        """Read one record in Python, converting its values. Raises `InvalidInput`."""
        if isinstance(record, bytes):
            record = documents.load(record, self._max_depth)
        if not isinstance(record, Mapping):
            raise InvalidInput(f"got {show(record)}; expected an object of field names and values")
        return tuple(self._cell(field, record) for field in self._fields)

    def _cell(self, field: Field, record: Mapping[str, Any]) -> Any:
        if "." not in field.name:
            return _clean(field, record.get(field.name))
        values = [v for v in documents.find_values(record, field.name) if not field.is_missing(v)]
        cells = [_clean(field, value) for value in values]
        if any(_comparable(cell) != _comparable(cells[0]) for cell in cells[1:]):
            raise InvalidInput(
                f"field {field.name!r} is {show(values[0])} as a dotted key and "
                f"{show(values[-1])} when nested; expected one value"
            )
        # A parent that is not an object is an error. If it counted as missing, the default would
        # be used and the record could evade a rule.
        for parent in () if cells else set(documents.parents(field.name)) - self._names:
            for value in documents.find_values(record, parent):
                if not isinstance(value, Mapping) and not scalars.is_missing(value):
                    description = f"field {parent!r} is {show(value)}"
                    raise InvalidInput(
                        f"{description}; expected an object that holds {field.name!r}"
                    )
        return cells[0] if cells else None


def _clean(field: Field, value: object) -> Any:
    if field.is_missing(value):
        return None
    try:
        return field.clean(value)
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as cause:
        error = InvalidInput(f"field {field.name!r} is {show(value)}; expected {field.expected}")
        if isinstance(cause, PastLimitError):
            error.http_status = 413
        raise error from None


def _comparable(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else getattr(cell, "text", cell)
