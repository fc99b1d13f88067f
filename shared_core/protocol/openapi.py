"""The OpenAPI 3.1 page of a server, with a typed route for each of its bundles."""

import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any
from urllib.parse import quote

from shared_core.protocol.description import Description
from shared_core.protocol.open_inference import OUTPUTS
from shared_core.protocol.schemas import NUMBER, STRING, Schema, array_of, object_of, or_null
from shared_core.serving.limits import RequestLimits

_OBJECT: Schema = {"type": "object"}
_BOOLEAN: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 0}


def document(bundles: Sequence[Description], limits: RequestLimits) -> dict[str, Any]:
    """Return the page. Its server is relative, so it holds under a platform's prefix."""
    paths: dict[str, Any] = {}
    schemas, words = {"Error": object_of({"error": STRING})}, list[str]()
    for number, bundle in enumerate(bundles, 1):
        name = bundle.identity.name
        # Generators make a class of this word, so it must be plain and unique.
        word = "".join(map(str.capitalize, re.findall("[A-Za-z0-9]+", name)))
        is_usable = word[:1].isalpha() and word.lower() not in map(str.lower, words)
        words.append(word := word if is_usable else f"Model{number}{word}")
        record, decision = _reference(f"{word}Record"), _reference(f"{word}Decision")
        schemas |= {
            f"{word}Record": bundle.schemas["record"],
            f"{word}Decision": bundle.schemas["decision"],
            f"{word}Request": _decide_body(record, limits),
            f"{word}Response": object_of({"decisions": array_of(decision)}),
        }
        paths[f"/v1/models/{quote(name)}/decide"] = _post(
            f"decide{word}",
            f"Decide records with {name} {bundle.identity.version}.",
            _reference(f"{word}Request"),
            _reference(f"{word}Response"),
        )
    page = {
        "openapi": "3.1.0",
        "info": {"title": "laya-plugins", "version": metadata.version("laya-plugins")},
        "servers": [{"url": "."}],
        "paths": paths | _general_paths([bundle.identity.name for bundle in bundles], limits),
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }
    return page | ({"security": [{"apiKey": []}]} if limits.needs_key else {})


def _general_paths(names: list[str], limits: RequestLimits) -> dict[str, Any]:
    model = STRING | {"examples": names}
    body = _decide_body(_OBJECT, limits)
    body["properties"] |= {"model": model, "explain": _BOOLEAN}
    asked = {"questions": _OBJECT, "model": STRING}
    values = array_of(or_null({"anyOf": [STRING, NUMBER]}))
    tensor = object_of(
        {"name": STRING, "datatype": STRING, "shape": array_of(_COUNT), "data": values}
    )
    outputs = array_of(object_of({"name": STRING | {"enum": list(OUTPUTS)}}))
    inference = {
        "id": STRING,
        "parameters": _OBJECT,
        "inputs": array_of(tensor),
        "outputs": outputs,
    }
    infer = _post(
        "infer",
        "Decide tensors, by the Open Inference Protocol.",
        object_of(inference, ["inputs"]),
        object_of({"model_name": STRING, "outputs": array_of(tensor)}),
    )
    in_path = [{"name": "model", "in": "path", "required": True, "schema": model}]
    listed = object_of({"models": array_of(_OBJECT)})
    return {
        "/v1/decide": _post(
            "decide",
            "Decide records with any bundle.",
            body,
            object_of({"decisions": array_of(_OBJECT)}),
        ),
        "/v1/systemone": _post(
            "answer",
            "Answer questions about a state.",
            object_of(asked | {"state": {}}, ["state", "questions"]),
            _OBJECT,
        ),
        "/v1/systemone/batch": _post(
            "answerBatch",
            "Answer questions about several states.",
            object_of(asked | {"states": array_of({})}, ["states", "questions"]),
            _OBJECT,
        ),
        "/v1/models": {"get": _operation("listModels", "List the bundles.", listed)},
        "/v1/status": {"get": _operation("status", "Show the state of each bundle.", listed)},
        "/v2/health/ready": {
            "get": _operation("ready", "Is the server ready?", _OBJECT) | {"security": []}
        },
        "/v2/models/{model}": {
            "parameters": in_path,
            "get": _operation("metadata", "Show a bundle's tensors and schemas.", _OBJECT),
        },
        "/v2/models/{model}/infer": {"parameters": in_path} | infer,
    }


def _decide_body(record: Schema, limits: RequestLimits) -> Schema:
    records = array_of(record) | {"maxItems": limits.settings.max_records}
    properties = {"records": records, "partial": _BOOLEAN, "reasons": _COUNT}
    return object_of(properties, ["records"]) | {"additionalProperties": False}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Schema) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _operation(name: str, summary: str, result: Schema) -> dict[str, Any]:
    responses = {
        "200": {"description": "The answer."} | _json(result),
        "default": {"description": "A refusal."} | _json(_reference("Error")),
    }
    return {"operationId": name, "summary": summary, "responses": responses}


def _post(name: str, summary: str, body: Schema, result: Schema) -> dict[str, Any]:
    request = {"requestBody": {"required": True} | _json(body)}
    return {"post": _operation(name, summary, result) | request}
