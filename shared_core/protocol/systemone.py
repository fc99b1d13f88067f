"""`POST /v1/systemone` and `GET /v1/models`, as Jev's official client calls them.

Each question is matched to the bundle that was packed with it. That bundle then decides the
request's state as an ordinary record.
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
from shared_core.protocol.http_request import HttpRequest
from shared_core.protocol.inference import Submit
from shared_core.protocol.question_answer import format_answer
from shared_core.serving.service import Service
from shared_core.stages.parse import documents

_DEFAULT_MODEL_NAMES = re.compile(r"((jev|laya)\b.*)?", re.IGNORECASE)
"""The default `model` values of the clients. They do not select a checkpoint or bundle."""
_EXPECTED_BODY = 'send {"state": ..., "questions": {"name": {"type": ...}}}'


async def answer_questions(
    service: Service, submit: Submit, request: HttpRequest
) -> dict[str, Any]:
    """Handle `POST /v1/systemone`: answer each question about the state in the body."""
    raw = await request.body(service)
    body = documents.load(raw, service.settings.max_json_depth + 2)
    questions = body.pop("questions", None) if isinstance(body, dict) else None
    if not questions or not isinstance(questions, dict):
        raise InvalidInput(f"there is no question; {_EXPECTED_BODY}")
    if body.get("assets"):
        raise InvalidInput("a checkpoint reads no images; leave `assets` out")
    service.check_rows(len(questions))
    pipelines, model = _question_pipelines(service), str(body.pop("model", None) or "")
    bundles = [
        _bundle_for(name, question, model, pipelines) for name, question in questions.items()
    ]
    admitted = service.admit_to_each([pipeline.manifest.name for pipeline in bundles], body)
    admitted.size = len(raw)
    try:
        decisions = await submit(admitted)
    except LayaError as error:
        if error._row is not None:
            at_place(error, f"question {show(list(questions)[error._row])}")
        raise
    answered = zip(questions, admitted.parts, decisions, strict=True)
    return {
        "model": ", ".join(
            dict.fromkeys(_checkpoint_name(part.pipeline) for part in admitted.parts)
        ),
        "answers": {
            name: format_answer(part.pipeline, decision) for name, part, decision in answered
        },
        "usage": {
            "input_tokens": 0,  # the protocol defines these as billable tokens
            "output_tokens": 0,
            "truncated": any("truncated" in decision.flags for decision in decisions),
        },
    }


async def list_models(service: Service, submit: Submit, request: HttpRequest) -> dict[str, Any]:
    """Handle `GET /v1/models`: list the bundles packed with a question, and their checkpoints."""
    models = {}
    for pipeline in _question_pipelines(service):
        name, date = pipeline.manifest.name, _release_date(pipeline)
        models[_checkpoint_name(pipeline)] = (
            "A checkpoint, for the questions that are packed with it.",
            date,
        )
        models[name] = (
            f"Version {pipeline.manifest.version} of "
            f"{pipeline.bundle.question and pipeline.bundle.question.text}",
            date,
        )
    entries = (
        {"name": model, "description": description, "release_date": released}
        for model, (description, released) in models.items()
    )
    return {"models": list(entries)}


def _question_pipelines(service: Service) -> list[Pipeline]:
    return [
        pipeline for pipeline in map(service.pipeline, service.names) if pipeline.bundle.question
    ]


def _checkpoint_name(pipeline: Pipeline) -> str:
    return PurePosixPath(str(pipeline.manifest.model.path)).name


def _release_date(pipeline: Pipeline) -> str:
    try:
        return datetime.date.fromtimestamp(
            (pipeline.bundle.root / MANIFEST).stat().st_mtime
        ).isoformat()
    except OSError:  # the bundle was moved after it was loaded
        return datetime.date.today().isoformat()


def _bundle_for(name: str, question: Any, model: str, pipelines: Sequence[Pipeline]) -> Pipeline:
    """Find the one bundle that was packed with `question`.

    `model` narrows the search to a checkpoint. It may name the checkpoint, or a bundle that uses
    it, in which case that bundle is preferred.
    """
    try:
        text = Question.of(question).text
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"question {show(name)}: {str(error)[:200]}") from None
    matches = [
        pipeline
        for pipeline in pipelines
        if pipeline.bundle.question and pipeline.bundle.question.text == text
    ]
    if checkpoints := {
        _checkpoint_name(pipeline)
        for pipeline in pipelines
        if model in (pipeline.manifest.name, _checkpoint_name(pipeline))
    }:
        on_checkpoint = [
            pipeline for pipeline in matches if _checkpoint_name(pipeline) in checkpoints
        ]
        if matches and not on_checkpoint:
            raise InvalidInput(
                f"question {show(name)} is packed with {_checkpoint_name(matches[0])}, and not "
                f"with {show(model)}; leave `model` at its default"
            )
        matches = [
            pipeline for pipeline in on_checkpoint if pipeline.manifest.name == model
        ] or on_checkpoint
    elif not _DEFAULT_MODEL_NAMES.fullmatch(model):
        known = dict.fromkeys(
            known_name
            for pipeline in pipelines
            for known_name in (_checkpoint_name(pipeline), pipeline.manifest.name)
        )
        raise UnknownModel(f"no model {show(model)}; {suggest(model, known)}")
    if not matches:
        raise InvalidInput(
            f"question {show(name)} is not packed here, with these instructions and these options "
            "in this order; save it as a JSON file, run `laya-plugins pack CHECKPOINT --question "
            "FILE.json --out DIR`, and serve DIR too"
        )
    if len(matches) > 1:
        names = ", ".join(pipeline.manifest.name for pipeline in matches)
        raise InvalidInput(
            f"question {show(name)} is in several bundles; set model to one of: {names}"
        )
    return matches[0]
