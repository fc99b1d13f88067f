"""A checkpoint of the `laya` model and one typed question, as a bundle."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from laya_plugins.build import statistics
from laya_plugins.build.pack import templates
from laya_plugins.build.pack.options import PackOptions
from laya_plugins.errors import UsageError
from laya_plugins.io.options import Options
from laya_plugins.io.samples import read_sample
from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import KnownAnswers, Question, self_test
from shared_core.toolkit.models import NEEDED, TOKENIZER
from shared_core.toolkit.pipelines import Runtime

QUESTION = "question.json"
STATE = {"name": "state", "type": "text", "structured": True}
MOST_STATES = 500
PROVED_STATES = 32
TOLERANCE = 1e-4
_STATES = [
    "Where is my order?",
    {"subject": "Refund", "open": True},
    ["Hello.", "It is broken."] * 300,
]
_MADE_UP = ["Please refund my card.", "The app is broken again!", "Thanks, all good.", "我要退款"]
"""For the self-test. They are few, since each costs every load a pass through a large model."""


def write(draft: Path, request: PackOptions, name: str, version: str) -> None:
    import laya

    checkpoint, question = request.model, _question(request.question)
    states = None if request.data is None else _states(request.data, request.reading)
    source = _find(os.fspath(checkpoint))
    path = re.sub(r"[^\w.-]", "_", Path(checkpoint).resolve().name).lstrip(".") or "checkpoint"
    for file in [
        *map(Path, NEEDED),
        *(f.relative_to(source) for f in source.glob(f"{TOKENIZER}/[!.]*")),
    ]:
        if not (source / file).is_file():
            raise UsageError(f"{checkpoint} is not a checkpoint of laya: it has no {file}")
        (draft / path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, draft / path / file)
    (draft / QUESTION).write_text(question.text + "\n", encoding="utf-8")
    model = {"path": path, "question": QUESTION, "kind": "classes", "classes": question.options}
    templates.write(draft, name, version, model, [STATE])

    with Runtime(draft, Settings.resolve(rungs=["cpu"]).offline()) as runtime:
        agent = laya.load(str(draft / path), device="cpu")
        _prove(runtime, agent, question, (states or _STATES)[:PROVED_STATES])
        known = _prove(runtime, agent, question, _MADE_UP)
        margins = [10 * TOLERANCE] * len(question.options)
        rows = [[text] for text in _MADE_UP]
        KnownAnswers(self_test.FORMAT, ["state"], rows, known, margins).write(draft)
        if states:
            records = [{"state": state} for state in states]
            statistics.write(draft, runtime._current(), records, with_rules=False)


def _question(given: Any) -> Question:
    place = "the question" if isinstance(given, Mapping) or hasattr(given, "model_dump") else given
    try:
        if isinstance(given, str | os.PathLike):
            given = json.loads(Path(given).read_bytes())  # which tells UTF-8, -16 and -32 apart
        elif hasattr(given, "model_dump"):  # one of the official client's
            given = given.model_dump()
        if (
            isinstance(given, Mapping)
            and given
            and all(isinstance(v, Mapping) for v in given.values())
        ):
            if len(given) > 1:
                raise ValueError(
                    f"it holds {len(given)} questions, and each is a bundle of its own"
                )
            [given] = given.values()
        question = Question.of(msgspec.to_builtins(given))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"{place}: {getattr(error, 'strerror', None) or error}; expected one question, as in "
            '{"type": "choice", "instructions": "Which team?", "criteria": ["billing", "tech"]}'
        ) from None
    if len(question.options) < 2 or "" in question.options:
        raise UsageError(f"{place}: there is nothing to decide; give two or more named options")
    return question


def _states(data: Any, reading: Options) -> list[Any]:
    """Of a file or a DataFrame, the column `state`. A list may also hold the texts themselves."""
    if isinstance(data, str | os.PathLike):
        data = read_sample(Path(data), reading, MOST_STATES)
    records = data.to_dict("records") if hasattr(data, "to_numpy") else data
    states = []
    for number, record in zip(range(MOST_STATES), records, strict=False):
        states.append(record.get("state") if isinstance(record, Mapping) else record)
        if not isinstance(states[-1], str | dict | list):
            raise UsageError(f"record {number} of the data has no `state`; name its text that")
    return states


def _find(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).parent.exists():
        raise UsageError(f"{name} is no folder; give a checkpoint's folder, or its name on the hub")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*NEEDED, f"{TOKENIZER}/*"]))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"{name} is no folder here, and the hub does not give it: {reason}"
        ) from None


def _prove(
    runtime: Runtime, agent: Any, question: Question, states: Sequence[Any]
) -> list[list[float]]:
    """Returns the original's probabilities."""
    decisions, known = runtime.decide_many([{"state": state} for state in states]), []
    for state, ours in zip(states, decisions.probabilities.tolist(), strict=True):
        said = agent.predict(state, {"asked": question.for_upstream()})["answers"]["asked"]
        theirs = (
            [1 - said["noul"], said["noul"]]
            if "noul" in said
            else [*said["probabilities"].values()]
        )
        if max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) > TOLERANCE:
            raise UsageError(
                f"nothing was written: for {str(state)[:60]!r} the bundle gives {ours}, and laya "
                f"{theirs}; unset LAYA_CPU_AMP, or install a laya that this release supports"
            )
        known.append(theirs)
    return known
