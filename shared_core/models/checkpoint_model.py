"""A checkpoint of the `laya` model, serving one question. The `laya` package builds the prompt."""

import functools
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.extras import require
from shared_core.api.settings import Settings
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection
from shared_core.bundle.question import Question
from shared_core.models import tokens
from shared_core.models.outputs import ModelOutputs
from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import RungDownError, Scorer, slots_of
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.strings import JsonListText
from shared_core.system import forks
from shared_core.system.cpus import threads_for
from shared_core.system.timeouts import TimeoutWorker

CHECKPOINT_FILES = ("rl_agent_config.json", "model.safetensors", "encoder/config.json")
TOKENIZER = "tokenizer"

_INPUTS = ("input_ids", "attention_mask", "marker_pos", "marker_mask", "qtype")
_LAYOUT = ("position_ids", "option_ids")

_agents: "weakref.WeakValueDictionary[tuple[str, str], Any]" = weakref.WeakValueDictionary()
"""The loaded checkpoints, by digest and device. Each is kept while any bundle uses it."""
_load_lock = forks.work_lock()


class CheckpointModel:
    """A `Model` that runs a `laya` checkpoint on PyTorch."""

    is_pinned = True
    gpu_batch_rows: int | None = None

    def __init__(
        self,
        folder: Folder,
        section: ModelSection,
        question: Question,
        inputs: Sequence[Field],
        examples: Batch,
    ) -> None:
        require("checkpoint", "laya")
        if [(field.type, field.may_be_missing) for field in inputs] != [("text", False)]:
            raise BundleError(
                f"{MANIFEST}: a checkpoint reads one required text; give each other feature "
                "`model = false`"
            )
        self._path, self._question = folder.root / str(section.path), question
        self._files_digest = _digest(folder, str(section.path))
        self._text_field, self._examples = inputs[0], examples
        self._outputs = ModelOutputs(section, str(section.path))
        self.width, self.slots = len(section.classes), slots_of(inputs)
        self.digest = digest_of(self._files_digest, question.text)
        self._scorer: QuestionScorer | None = None

    def count_tokens(self, batch: Batch) -> list[int]:
        """Return how many tokens the model reads for each record, with those of the question."""
        states = self._text_field.strings_in(batch)
        return self._scorer.count_tokens(states) if self._scorer else [0] * len(states)

    def rungs(self, settings: Settings) -> Mapping[str, Callable[[], Scorer]]:
        devices = {"cuda": f"cuda:{settings.device}", "cpu": "cpu"}
        return {
            rung: functools.partial(self._load, device, settings)
            for rung, device in devices.items()
        }

    def trim(self, top_rung: str) -> None:
        pass

    def may_hang(self, rung: str) -> bool:
        """PyTorch cannot be interrupted on any device."""
        return True

    def _load(self, device: str, settings: Settings) -> Scorer:
        import torch

        if device != "cpu" and not 0 <= settings.device < torch.cuda.device_count():
            remedy = "check the driver, and install a build of PyTorch for CUDA"
            raise RungDownError(
                f"PyTorch has no CUDA device {settings.device}; {remedy}", "install"
            )
        torch.set_num_threads(threads_for(settings))
        try:
            self._scorer = scorer = QuestionScorer(
                agent_for(self._path, self._files_digest, device), self._question
            )
        except RungDownError:
            raise
        except Exception as error:
            raise RungDownError(f"{self._path.name}: {error}") from None

        def score(batch: Batch, rows: Rows) -> Scores:
            scores, truncated = scorer(self._text_field.strings_in(batch, rows))
            batch.outcome["truncated"][rows[truncated]] = True
            return scores

        def size(batch: Batch, rows: Rows) -> float:
            lengths = map(len, self._text_field.strings_in(batch, rows))
            return len(rows) + sum(min(length, 8 * scorer.max_tokens) for length in lengths) / 32

        return self._outputs.checked(
            TimeoutWorker(score, size, settings.hang_ms / 1000), self._examples
        )


def _digest(folder: Folder, path: str) -> str:
    """Return the digest of a checkpoint's files.

    This also checks that no file is missing, since `laya` would download it, and that no config
    names code to run.
    """
    tokenizer_files = sorted(file.name for file in (folder.root / path / TOKENIZER).glob("[!.]*"))
    names = [
        *CHECKPOINT_FILES,
        *(f"{TOKENIZER}/{name}" for name in tokenizer_files or ["tokenizer.json"]),
    ]
    for name in (name for name in names if name.endswith("config.json")):
        if '"auto_map"' in folder.text(f"{path}/{name}"):
            raise BundleError(
                f"{path}/{name} names code to run (auto_map), which a bundle may not contain"
            )
    return digest_of({name: folder.digest(f"{path}/{name}") for name in names})


def agent_for(path: Path, digest: str, device: str) -> Any:
    """Return the `laya` agent for a checkpoint on a device, loading it only if no bundle has."""
    import laya

    with _load_lock:
        agent = _agents.get((digest, device)) or laya.load(str(path), device=device)
        if agent.device.type != device.partition(":")[0]:  # `laya` falls back with only a warning
            raise RungDownError(f"the model could not be put on {device}")
        _agents[digest, device] = agent
        return agent


class QuestionScorer:
    """Scores texts as `laya`'s `predict_batch` does, but unrounded, in FP32, grouped by length."""

    def __init__(self, agent: Any, question: Question) -> None:
        from laya import common

        self._agent, self._common, upstream_question = agent, common, question.for_upstream()
        agent._check_question("question", upstream_question)
        self._questions = {"": agent._to_internal(upstream_question)}
        self._order, self._width = question.option_order, len(question.options)
        kind = common.QTYPES[question.type]
        bucket = common.temp_bucket(kind, self._width)
        self._temperature = agent.temperature_by_options.get(bucket, agent.temperature[kind])
        self.max_tokens = int(agent.cfg.get("max_len", 512))

    def __call__(self, states: Sequence[str]) -> tuple[Scores, list[bool]]:
        """Return each text's probabilities, and whether it was truncated."""
        # Storing this on `self` would make a reference cycle, which would keep the checkpoint in
        # memory after the bundle is closed.
        encode = self._common._reuse_question_tokens(self._encode)
        items, scores = encode(states), np.empty((len(states), self._width), np.float32)
        for group in tokens.by_length([item["ids"] for item in items]):
            probabilities = self._probabilities([items[i] for i in group])
            scores[group] = [
                self._common.unpermute_probs(row, self._order) for row in probabilities
            ]
        return scores, [item["state_stats"]["truncated"] for item in items]

    def count_tokens(self, states: Sequence[str]) -> list[int]:
        return [len(item["ids"]) for item in self._encode(states)]

    def _encode(self, states: Sequence[str]) -> list[Any]:
        return [
            self._agent._encode_state(_to_upstream_state(state), [""], self._questions)[0]
            for state in states
        ]

    def _probabilities(self, items: list[Any]) -> Any:
        import torch

        agent = self._agent
        tensors = self._common.collate_items([items], agent.tok.pad_token_id)
        layout = {name: tensors[name].to(agent.device) for name in _LAYOUT if name in tensors}
        with torch.inference_mode():
            logits, _ = agent.model(*(tensors[name].to(agent.device) for name in _INPUTS), **layout)
            return torch.softmax(logits / self._temperature, -1).cpu().numpy()


def _to_upstream_state(state: str) -> Any:
    """Convert a text to the form that `laya` takes.

    A conversation is passed as a list, so that `laya` keeps its end when truncating. Lone
    surrogates are replaced, because they are valid in JSON but not in the Rust tokenizer.
    """
    text = state if state.isascii() else state.encode(errors="replace").decode()
    return json.loads(text) if isinstance(state, JsonListText) else text
