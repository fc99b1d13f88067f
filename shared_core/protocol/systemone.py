"""`POST /v1/systemone`, its batch form and `GET /v1/models`, as Jev's and `laya`'s clients use.

Each question is matched to the bundle that was packed with it. That bundle then decides the
request's state as an ordinary record.
"""

import re
from collections.abc import Sequence
from typing import Any

from shared_core.api.errors import InvalidInput, LayaError, UnknownModel, at_place, show, suggest
from shared_core.bundle.question import Question
from shared_core.protocol.bundles import Bundles, Call
from shared_core.protocol.description import Identity
from shared_core.protocol.http_request import HttpRequest
from shared_core.serving.limits import SMALL_REQUEST_BYTES
from shared_core.stages.parse import documents

_DEFAULT_MODEL_NAMES = re.compile(r"((jev|laya)\b.*)?", re.IGNORECASE)
"""The default `model` values of the clients. They do not select a checkpoint or bundle."""
_EXPECTED_BODY = 'send {"state": ..., "questions": {"name": {"type": ...}}}'


async def answer_questions(bundles: Bundles, request: HttpRequest) -> dict[str, Any]:
    """Handle `POST /v1/systemone`: answer each question about the state in the body."""
    return (await _answer(bundles, request, is_batch=False))[0]


async def answer_batch(bundles: Bundles, request: HttpRequest) -> dict[str, Any]:
    """Handle `POST /v1/systemone/batch`: answer the same questions about each of `states`."""
    results = await _answer(bundles, request, is_batch=True)
    tokens = sum(result["usage"]["input_tokens"] for result in results)
    return {"results": results, "total_usage": {"input_tokens": tokens, "output_tokens": 0}}


async def _answer(bundles: Bundles, request: HttpRequest, is_batch: bool) -> list[dict[str, Any]]:
    raw, limits = await request.body(bundles.limits), bundles.limits
    if is_batch and len(raw) > SMALL_REQUEST_BYTES:  # millions of states must not be built
        limits.check_rows(documents.count_items(raw, depth=2))
    body = documents.load(raw, limits.settings.max_json_depth + 2)
    questions = body.pop("questions", None) if isinstance(body, dict) else None
    if not questions or not isinstance(questions, dict):
        raise InvalidInput(f"there is no question; {_EXPECTED_BODY}")
    if body.get("assets"):
        raise InvalidInput("a checkpoint reads no images; leave `assets` out")
    model, states = (
        str(body.pop("model", None) or ""),
        body.pop("states", None) if is_batch else [0],
    )
    if not states or not isinstance(states, list):
        raise InvalidInput('there is no state; send {"states": [...], "questions": {...}}')
    limits.check_rows(len(questions) * len(states))
    records = [body | {"state": state} for state in states] if is_batch else [body]

    packed = [bundle for bundle in await bundles.identities() if bundle.question]
    chosen = [_bundle_for(name, question, model, packed) for name, question in questions.items()]
    try:
        call = Call(records, len(raw), request.caller())
        answers = await bundles.answer([bundle.name for bundle in chosen], call)
    except LayaError as error:
        if error._row is not None:
            question, state = divmod(error._row, len(records))
            place = f"question {show(list(questions)[question])}"
            at_place(error, f"state {state}, {place}" if is_batch else place)
        raise
    checkpoints = ", ".join(dict.fromkeys(str(bundle.checkpoint) for bundle in chosen))
    return [
        {
            "model": checkpoints,
            "answers": {name: a.fields for name, a in zip(questions, of_state, strict=True)},
            "usage": {
                "input_tokens": sum(answer.tokens for answer in of_state),
                "output_tokens": 0,
                "truncated": any(answer.is_truncated for answer in of_state),
            },
        }
        for of_state in (answers[state :: len(records)] for state in range(len(records)))
    ]


async def list_models(bundles: Bundles, request: HttpRequest) -> dict[str, Any]:
    """Handle `GET /v1/models`: list the bundles, and the checkpoints of those with a question."""
    models = {}
    for bundle in await bundles.identities():
        about = f"Version {bundle.version}" + (f" of {bundle.question}" if bundle.question else "")
        if bundle.checkpoint:
            text = "A checkpoint, for the questions that are packed with it."
            models[bundle.checkpoint] = text, bundle.release_date
        models[bundle.name] = about, bundle.release_date
    entries = (
        {"name": model, "description": description, "release_date": released}
        for model, (description, released) in models.items()
    )
    return {"models": list(entries)}


def _bundle_for(name: str, question: Any, model: str, bundles: Sequence[Identity]) -> Identity:
    """Find the one bundle that was packed with `question`.

    `model` narrows the search to a checkpoint. It may name the checkpoint, or a bundle that uses
    it, in which case that bundle is preferred.
    """
    try:
        text = Question.of(question).text
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"question {show(name)}: {str(error)[:200]}") from None
    matches = [bundle for bundle in bundles if bundle.question == text]
    if checkpoints := {b.checkpoint for b in bundles if model in (b.name, b.checkpoint)}:
        on_checkpoint = [bundle for bundle in matches if bundle.checkpoint in checkpoints]
        if matches and not on_checkpoint:
            raise InvalidInput(
                f"question {show(name)} is packed with {matches[0].checkpoint}, and not "
                f"with {show(model)}; leave `model` at its default"
            )
        matches = [bundle for bundle in on_checkpoint if bundle.name == model] or on_checkpoint
    elif not _DEFAULT_MODEL_NAMES.fullmatch(model):
        known = dict.fromkeys(name for b in bundles for name in (str(b.checkpoint), b.name))
        raise UnknownModel(f"no model {show(model)}; {suggest(model, known)}")
    if not matches:
        raise InvalidInput(
            f"question {show(name)} is not packed here, with these instructions and these options "
            "in this order; save it as a JSON file, run `laya-plugins pack CHECKPOINT --question "
            "FILE.json --out DIR`, and serve DIR too"
        )
    if len(matches) > 1:
        names = ", ".join(bundle.name for bundle in matches)
        raise InvalidInput(
            f"question {show(name)} is in several bundles; set model to one of: {names}"
        )
    return matches[0]
