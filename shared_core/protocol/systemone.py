"""`POST /v1/systemone` and `GET /v1/models`, as Jev's official client calls them.

Each question is matched to the bundle that was packed with it, and is then an ordinary record.
"""

import datetime
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from shared_core.api.errors import InvalidInput, LayaError, UnknownModel, at_place, show, suggest
from shared_core.bundle.folder import MANIFEST
from shared_core.bundle.question import Question
from shared_core.pipeline.pipeline import Pipeline
from shared_core.protocol.answers import answer
from shared_core.protocol.bodies import HttpRequest
from shared_core.protocol.inference import Submit
from shared_core.serving.service import Service
from shared_core.stages.parse import documents

_ANY_MODEL = re.compile(r"((jev|laya)\b.*)?", re.IGNORECASE)
"""The clients' defaults, which name nothing that is served here."""
_EXPECTED = 'send {"state": ..., "questions": {"name": {"type": ...}}}'


async def ask(service: Service, submit: Submit, request: HttpRequest) -> dict[str, Any]:
    body = documents.load(await request.body(service), service.settings.max_json_depth + 2)
    questions = body.pop("questions", None) if isinstance(body, dict) else None
    if not questions or not isinstance(questions, dict):
        raise InvalidInput(f"there is no question; {_EXPECTED}")
    if body.get("assets"):
        raise InvalidInput("a checkpoint reads no images; leave `assets` out")
    service.check_rows(len(questions))
    packed, model = _packed(service), str(body.pop("model", None) or "")
    bundles = [_bundle_for(name, given, model, packed) for name, given in questions.items()]
    admitted = service.admit_to_each([own.manifest.name for own in bundles], body)
    try:
        decisions = await submit(admitted)
    except LayaError as error:
        if error._row is not None:
            at_place(error, f"question {show(list(questions)[error._row])}")
        raise
    answered = zip(questions, admitted.parts, decisions, strict=True)
    return {
        "model": ", ".join(dict.fromkeys(_checkpoint(part.pipeline) for part in admitted.parts)),
        "answers": {name: answer(part.pipeline, own) for name, part, own in answered},
        "usage": {
            "input_tokens": 0,  # which the protocol defines as those to be billed
            "output_tokens": 0,
            "truncated": any("truncated" in own.flags for own in decisions),
        },
    }


async def models(service: Service, submit: Submit, request: HttpRequest) -> dict[str, Any]:
    found = {}
    for own in _packed(service):
        name, date = own.manifest.name, _date(own)
        found[_checkpoint(own)] = "A checkpoint, for the questions that are packed with it.", date
        found[name] = (
            f"Version {own.manifest.version} of {own.bundle.question and own.bundle.question.text}",
            date,
        )
    listed = ({"name": n, "description": d, "release_date": at} for n, (d, at) in found.items())
    return {"models": list(listed)}


def _packed(service: Service) -> list[Pipeline]:
    return [own for own in map(service.pipeline, service.names) if own.bundle.question]


def _checkpoint(pipeline: Pipeline) -> str:
    return PurePosixPath(str(pipeline.manifest.model.path)).name


def _date(pipeline: Pipeline) -> str:
    try:
        return datetime.date.fromtimestamp(
            (pipeline.bundle.root / MANIFEST).stat().st_mtime
        ).isoformat()
    except OSError:  # it has been moved since it was loaded
        return datetime.date.today().isoformat()


def _bundle_for(name: str, given: Any, model: str, packed: Sequence[Pipeline]) -> Pipeline:
    """`model` may name a checkpoint, or a bundle and thereby its checkpoint too."""
    try:
        text = Question.of(given).text
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"question {show(name)}: {str(error)[:200]}") from None
    found = [own for own in packed if own.bundle.question and own.bundle.question.text == text]
    if named := {
        _checkpoint(own) for own in packed if model in (own.manifest.name, _checkpoint(own))
    }:
        on_it = [own for own in found if _checkpoint(own) in named]
        if found and not on_it:
            raise InvalidInput(
                f"question {show(name)} is packed with {_checkpoint(found[0])}, and not with "
                f"{show(model)}; leave `model` at its default"
            )
        found = [own for own in on_it if own.manifest.name == model] or on_it
    elif not _ANY_MODEL.fullmatch(model):
        known = dict.fromkeys(n for own in packed for n in (_checkpoint(own), own.manifest.name))
        raise UnknownModel(f"no model {show(model)}; {suggest(model, known)}")
    if not found:
        raise InvalidInput(
            f"question {show(name)} is not packed here, with these instructions and these options "
            "in this order; save it as a JSON file, run `laya-plugins pack CHECKPOINT --question "
            "FILE.json --out DIR`, and serve DIR too"
        )
    if len(found) > 1:
        names = ", ".join(own.manifest.name for own in found)
        raise InvalidInput(
            f"question {show(name)} is in several bundles; set model to one of: {names}"
        )
    return found[0]
