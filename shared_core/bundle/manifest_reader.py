"""Parses `laya.toml` into a `Manifest`. Its errors name the key that is wrong."""

import re
import tomllib
from typing import Any

import msgspec
from msgspec import inspect

from shared_core.api.errors import BundleError, show, suggest
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import FORMAT, MAX_DOTS, Manifest

_MANIFEST_TYPE = inspect.type_info(Manifest)
_KEY_PART = r"""([\w-]+|"(\\.|[^"\\\n])*"|'[^'\n]*')"""
_DEEP_KEY = re.compile(rf"^[ \t\[]*({_KEY_PART}[ \t]*\.[ \t]*){{{MAX_DOTS + 1}}}", re.MULTILINE)
"""`tomllib` takes time and memory in proportion to the square of the number of dots in a key."""


def read_manifest(folder: Folder) -> Manifest:
    """Read and validate a bundle's manifest. Raises `BundleError` if it is invalid."""
    text = folder.text(MANIFEST)
    if deep_key := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep_key.start()) + 1
        raise BundleError(f"{MANIFEST}:{line}: the key has over {MAX_DOTS} dots; remove it")
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{MANIFEST} is not valid TOML: {error}") from None
    if data.get("format") != FORMAT:
        problem = f"format is {show(data['format'])}" if "format" in data else "format is absent"
        raise BundleError(
            f"{MANIFEST}: {problem}, and this release reads `format = {FORMAT}`; "
            "set it to that or, if a later release wrote the bundle, upgrade laya-plugins"
        )
    _check_keys_and_choices(data, _MANIFEST_TYPE, "")
    try:
        return msgspec.convert(data, Manifest)
    except msgspec.ValidationError as error:
        message, _, key = str(error).partition(" - at `$.")
        message = message.replace("Object missing required field", "add the key").replace(
            " | null", ""
        )
        raise _error(_with_feature_name(key.rstrip("`"), data), message) from None


def _check_keys_and_choices(value: Any, type_info: inspect.Type, key: str) -> None:
    """Refuse unknown keys and choices with a "did you mean" hint, which msgspec does not give."""
    match type_info, value:
        case _, int() if value.bit_length() > 1024:  # in hex, it may have too many digits to print
            raise _error(key, "the number is too large; the limit is about 1.8e308")
        case inspect.StructType(), dict():
            fields = {field.name: field.type for field in type_info.fields}
            for name, item in value.items():
                if name in fields:
                    _check_keys_and_choices(item, fields[name], f"{key}.{name}".lstrip("."))
                elif key and name in Manifest.__struct_fields__:
                    raise _error(key, f"unknown key {name!r} here; move it above the first table")
                elif name != type_info.tag_field:
                    raise _error(key, f"unknown key {name!r}; {suggest(name, fields)}")
        case inspect.VarTupleType(), list():
            for index, item in enumerate(value):
                _check_keys_and_choices(item, type_info.item_type, f"{key}[{index}]")
        case inspect.LiteralType(), str() if value not in type_info.values:
            raise _error(
                key, f"{value!r} is not a choice; {suggest(value, map(str, type_info.values))}"
            )
        case inspect.UnionType(types=[inspect.StructType(tag=str()), *_]), {"type": str(tag)}:
            structs_by_tag = {
                str(t.tag): t for t in type_info.types if isinstance(t, inspect.StructType)
            }
            if tag not in structs_by_tag:
                raise _error(key, f"unknown type {tag!r}; {suggest(tag, structs_by_tag)}")
            _check_keys_and_choices(value, structs_by_tag[tag], key)
        case inspect.UnionType(types=[inner_type, inspect.NoneType()]), _:
            _check_keys_and_choices(value, inner_type, key)


def _with_feature_name(key: str, data: dict[str, Any]) -> str:
    match = re.match(r"features\[(\d+)\]", key)
    feature = data["features"][int(match[1])] if match else None
    name = feature.get("name") if isinstance(feature, dict) else None
    return f"{key} ({name})" if isinstance(name, str) else key


def _error(key: str, message: str) -> BundleError:
    return BundleError(": ".join(filter(None, (MANIFEST, key, message))))
