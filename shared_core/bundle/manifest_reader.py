"""From the text of `laya.toml` to a `Manifest`, or to an error that names the key."""

import re
import tomllib
from typing import Any

import msgspec
from msgspec import inspect

from shared_core.api.errors import BundleError, show, suggest
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import FORMAT, Manifest

_SHAPE = inspect.type_info(Manifest)


def read_manifest(folder: Folder) -> Manifest:
    try:
        data = tomllib.loads(folder.text(MANIFEST))
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{MANIFEST} is not valid TOML: {error}") from None
    if data.get("format") != FORMAT:
        found = f"format is {show(data['format'])}" if "format" in data else "format is absent"
        raise BundleError(
            f"{MANIFEST}: {found}, and this release reads `format = {FORMAT}`; "
            "write that, or if a later release wrote the bundle, upgrade laya-plugins"
        )
    _check_words(data, _SHAPE, "")
    try:
        return msgspec.convert(data, Manifest)
    except msgspec.ValidationError as error:
        what, _, key = str(error).partition(" - at `$.")
        what = what.replace("Object missing required field", "add the key").replace(" | null", "")
        raise _error(_with_feature_name(key.rstrip("`"), data), what) from None


def _check_words(value: Any, shape: inspect.Type, key: str) -> None:
    """Refuse unknown keys and choices, with the nearest known one, which msgspec cannot name."""
    match shape, value:
        case inspect.StructType(), dict():
            fields = {field.name: field.type for field in shape.fields}
            for name, item in value.items():
                if name in fields:
                    _check_words(item, fields[name], f"{key}.{name}".lstrip("."))
                elif name != shape.tag_field:
                    raise _error(key, f"unknown key {name!r}; {suggest(name, fields)}")
        case inspect.VarTupleType(), list():
            for index, item in enumerate(value):
                _check_words(item, shape.item_type, f"{key}[{index}]")
        case inspect.LiteralType(), str() if value not in shape.values:
            raise _error(
                key, f"{value!r} is not a choice; {suggest(value, map(str, shape.values))}"
            )
        case inspect.UnionType(types=[inspect.StructType(tag=str()), *_]), {"type": str(tag)}:
            kinds = {str(t.tag): t for t in shape.types if isinstance(t, inspect.StructType)}
            if tag not in kinds:
                raise _error(key, f"unknown type {tag!r}; {suggest(tag, kinds)}")
            _check_words(value, kinds[tag], key)
        case inspect.UnionType(types=[only, inspect.NoneType()]), _:
            _check_words(value, only, key)


def _with_feature_name(key: str, data: dict[str, Any]) -> str:
    found = re.match(r"features\[(\d+)\]", key)
    feature = data["features"][int(found[1])] if found else None
    return f"{key} ({feature['name']})" if isinstance(feature, dict) and "name" in feature else key


def _error(key: str, what: str) -> BundleError:
    return BundleError(": ".join(filter(None, (MANIFEST, key, what))))
