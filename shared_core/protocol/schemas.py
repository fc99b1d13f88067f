"""JSON Schemas of one bundle's records and decisions."""

from typing import Any, get_args

from shared_core.api.decision import Source
from shared_core.bundle import features
from shared_core.bundle.manifest import Manifest
from shared_core.stages.parse.fields import Field

MAX_EXAMPLES = 50

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
NUMBER: Schema = {"type": "number"}


def array_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def object_of(properties: dict[str, Schema], required: Any = None) -> Schema:
    """By default all properties are required."""
    names = list(properties if required is None else required)
    return {"type": "object", "properties": properties} | ({"required": names} if names else {})


def or_null(schema: Schema) -> Schema:
    return {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]}


def record_schema(fields: list[Field], max_text_chars: int) -> Schema:
    """A dotted name is one key here, although a server also takes it as nested objects."""
    required = [f.name for f in fields if not f.feature.optional and f.feature.default is None]
    values = {field.name: _value_schema(field, max_text_chars) for field in fields}
    return object_of({n: v if n in required else or_null(v) for n, v in values.items()}, required)


def _value_schema(field: Field, max_text_chars: int) -> Schema:
    match feature := field.feature:
        case features.Number():
            limits = {"minimum": feature.min, "maximum": feature.max}
            return NUMBER | {key: limit for key, limit in limits.items() if limit is not None}
        case features.Bool():
            return {"type": "boolean"}
        case features.Vector():
            return array_of(NUMBER) | {"minItems": feature.size, "maxItems": feature.size}
        case features.Time():
            return {"anyOf": [STRING | {"format": "date-time"}, NUMBER]}
        case features.Text() if feature.structured:
            return {"anyOf": [STRING, {"type": "object"}, array_of({})]}
        case features.Text():
            return STRING | {"maxLength": max_text_chars}
        case features.Category() if field.listed:  # not an enum, since other values are accepted
            are_integers = all(isinstance(value, int) for value in field.listed)
            examples = [v if are_integers else str(v) for v in field.listed[:MAX_EXAMPLES]]
            return {"type": "integer" if are_integers else "string", "examples": examples}
        case features.Ip():
            return STRING | {"examples": ["192.0.2.1"]}
    return {"anyOf": [STRING, {"type": "integer"}]}


def decision_schema(manifest: Manifest) -> Schema:
    """Describe a `Decision` as JSON. A reload may add an action, so those are only examples."""
    scores = or_null(object_of(dict.fromkeys(manifest.model.classes, NUMBER), ()))
    always = {
        "id": STRING,
        "action": or_null(STRING | {"examples": list(manifest.all_actions[:MAX_EXAMPLES])}),
        "labels": or_null(array_of(STRING)),
        "scores": scores,
        "confidence": or_null(NUMBER),
        "probabilities": scores,
        "source": or_null(STRING | {"examples": list(get_args(Source))}),
        "rung": or_null(STRING),
        "gated": {"type": "boolean"},
        "rules": array_of(STRING),
        "flags": array_of(STRING),
        "version": STRING,
        "digest": STRING,
        "error": or_null(STRING),
    }
    reason = array_of({"anyOf": [STRING, NUMBER]}) | {"minItems": 2, "maxItems": 2}
    unless_empty = {"unknown_rules": array_of(STRING), "reasons": array_of(reason)}
    return object_of(always | unless_empty, always)
