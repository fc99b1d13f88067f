"""Packs a checkpoint of the `laya` model and one typed question into a bundle."""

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
from laya_plugins.io.options import ReadOptions
from laya_plugins.io.samples import read_sample
from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import KnownAnswers, Question, self_test
from shared_core.toolkit.models import CHECKPOINT_FILES, TOKENIZER
from shared_core.toolkit.pipelines import Runtime

QUESTION = "question.json"
STATE = {"name": "state", "type": "text", "structured": True}
MAX_STATES = 500
PARITY_STATES = 32
TOLERANCE = 1e-4
_DEFAULT_STATES = [
    "Where is my order?",
    {"subject": "Refund", "open": True},
    ["Hello.", "It is broken."] * 300,
]
_SELF_TEST_STATES = [
    "Please refund my card.",
    "The app is broken again!",
    "Thanks, all good.",
    "我要退款",
]
"""Inputs for the self-test. They are few, because each runs through a large model at every load."""


def write(draft: Path, options: PackOptions, name: str, version: str) -> None:
    """Write a checkpoint's bundle into `draft`, and check that it answers as `laya` does."""
    import laya

    checkpoint, question = options.model, _parse_question(options.question)
    states = None if options.data is None else _read_states(options.data, options.reading)
    checkpoint_folder = _find_checkpoint(os.fspath(checkpoint))
    path = re.sub(r"[^\w.-]", "_", Path(checkpoint).resolve().name).lstrip(".") or "checkpoint"
    for file in [
        *map(Path, CHECKPOINT_FILES),
        *(f.relative_to(checkpoint_folder) for f in checkpoint_folder.glob(f"{TOKENIZER}/[!.]*")),
    ]:
        if not (checkpoint_folder / file).is_file():
            raise UsageError(f"{checkpoint} is not a checkpoint of laya: it has no {file}")
        (draft / path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint_folder / file, draft / path / file)
    (draft / QUESTION).write_text(question.text + "\n", encoding="utf-8")
    model = {"path": path, "question": QUESTION, "kind": "classes", "classes": question.options}
    templates.write(draft, name, version, model, [STATE])

    with Runtime(draft, Settings.resolve(rungs=["cpu"]).offline()) as runtime:
        agent = laya.load(str(draft / path), device="cpu")
        _check_parity(runtime, agent, question, (states or _DEFAULT_STATES)[:PARITY_STATES])
        expected = _check_parity(runtime, agent, question, _SELF_TEST_STATES)
        tolerances = [10 * TOLERANCE] * len(question.options)
        rows = [[text] for text in _SELF_TEST_STATES]
        KnownAnswers(self_test.FORMAT, ["state"], rows, expected, tolerances).write(draft)
        if states:
            records = [{"state": state} for state in states]
            statistics.write(draft, runtime._current(), records, with_rules=False)


def _parse_question(spec: Any) -> Question:
    """Parse a question from a JSON file's path, a mapping, or an object of the official client."""
    location = "the question" if isinstance(spec, Mapping) or hasattr(spec, "model_dump") else spec
    try:
        if isinstance(spec, str | os.PathLike):
            spec = json.loads(Path(spec).read_bytes())  # json detects UTF-8, -16 and -32
        elif hasattr(spec, "model_dump"):  # a question object of the official client
            spec = spec.model_dump()
        if (
            isinstance(spec, Mapping)
            and spec
            and all(isinstance(v, Mapping) for v in spec.values())
        ):
            if len(spec) > 1:
                raise ValueError(
                    f"it holds {len(spec)} questions, but a bundle takes one; pack each separately"
                )
            [spec] = spec.values()
        question = Question.of(msgspec.to_builtins(spec))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"{location}: {getattr(error, 'strerror', None) or error}; "
            "expected one question, as in "
            '{"type": "choice", "instructions": "Which team?", "criteria": ["billing", "tech"]}'
        ) from None
    if len(question.options) < 2 or "" in question.options:
        raise UsageError(f"{location}: the question needs two or more named options")
    return question


def _read_states(data: Any, read_options: ReadOptions) -> list[Any]:
    """Return the `state` column of a file, a DataFrame or records. A list may hold plain texts."""
    if isinstance(data, str | os.PathLike):
        data = read_sample(Path(data), read_options, MAX_STATES)
    records = data.to_dict("records") if hasattr(data, "to_numpy") else data
    states = []
    for number, record in zip(range(MAX_STATES), records, strict=False):
        states.append(record.get("state") if isinstance(record, Mapping) else record)
        if not isinstance(states[-1], str | dict | list):
            raise UsageError(
                f"record {number} of the data has no `state`; put its text in a field of that name"
            )
    return states


def _find_checkpoint(name: str) -> Path:
    """Return the checkpoint's local folder, downloading it if `name` is a name on the hub."""
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).parent.exists():
        raise UsageError(
            f"{name} is not a folder; give a checkpoint's folder, or its name on the hub"
        )
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*CHECKPOINT_FILES, f"{TOKENIZER}/*"]))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"{name} is not a local folder, and downloading it from the hub failed: {reason}"
        ) from None


def _check_parity(
    runtime: Runtime, agent: Any, question: Question, states: Sequence[Any]
) -> list[list[float]]:
    """Compare the bundle with the original on `states`, and return the original's scores."""
    decisions, expected = runtime.decide_many([{"state": state} for state in states]), []
    for state, served in zip(states, decisions.probabilities.tolist(), strict=True):
        answer = agent.predict(state, {"asked": question.for_upstream()})["answers"]["asked"]
        original = (
            [1 - answer["noul"], answer["noul"]]
            if "noul" in answer
            else [*answer["probabilities"].values()]
        )
        if max(abs(a - b) for a, b in zip(served, original, strict=True)) > TOLERANCE:
            raise UsageError(
                f"nothing was written: for {str(state)[:60]!r} the bundle gives {served}, and laya "
                f"{original}; unset LAYA_CPU_AMP, or install a laya that this release supports"
            )
        expected.append(original)
    return expected
