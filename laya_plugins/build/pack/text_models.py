"""Loads a Hugging Face checkpoint, to save it into a bundle and to run it as the original."""

import importlib.util
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from laya_plugins.build.pack.networks import export_torch
from laya_plugins.errors import UsageError
from shared_core.api.extras import MissingExtraError, require
from shared_core.toolkit.models import CPU, open_session, tokens

MAX_GRAPH_BYTES = 2**31 - 2**20
DEFAULT_MAX_TOKENS = 512

_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_GRAPH_FILES = ["onnx/model.onnx", "model.onnx"]
_WEIGHT_SUFFIXES = ("_data*", ".data")
"""The suffixes that exporters add to a graph's file name for its external weights."""
_POOLINGS = {"mean": "mean", "cls": "first", "max": "max", "lasttoken": "last"}


class TextModel:
    """A sequence classifier or sentence encoder. It is exported to ONNX if it has no such file."""

    def __init__(self, name: str | Path, prefix: str | None = None) -> None:
        """`prefix` goes before each text. By default it is the encoder's own prompt, if any."""
        require("text", "tokenizers")
        self.name = name
        self._folder = folder = Path(name) if Path(name).is_dir() else _download(str(name))
        self.config = self._read_json("config.json")
        if not self.config and not any((folder / file).is_file() for file in _GRAPH_FILES):
            raise UsageError(
                f"{name} has no config.json or MLmodel, so it is not the folder of a Hugging Face "
                "or an MLflow model; name the model's own file"
            )
        architectures = self.config.get("architectures") or ()
        self.classifies = any("ForSequenceClassification" in a for a in architectures)
        self.keys = self._token_keys() | ({} if self.classifies else self._pooling_keys())
        self._prefix = self._default_prompt() if prefix is None else prefix
        self.keys |= {"prefix": self._prefix} if self._prefix else {}
        if self._prefix and not self._pooling_config().get("include_prompt", True):
            raise self._unsupported("leaves its prompt out of the pooling")

        self._scratch = tempfile.TemporaryDirectory()
        self._tokenizer = folder / "tokenizer.json"
        graph = next((folder / file for file in _GRAPH_FILES if (folder / file).is_file()), None)
        if not (graph and self._tokenizer.is_file()):
            self._export_tokenizer()
        self._module = None if graph else self._export_graph()
        self._graph = self._load_graph(graph)
        self._check_case()

    def save(self, folder: Path, file: str) -> None:
        """Write the graph, as `file`, and the tokenizer into `folder`."""
        onnx.save(self._graph, folder / file)
        shutil.copyfile(self._tokenizer, folder / "tokenizer.json")

    def run(self, texts: Sequence[tokens.TextInput]) -> Any:
        """Return logits or embeddings, using the checkpoint's own libraries where installed."""
        if self._sentence_transformer:
            return self._sentence_transformer.encode(
                list(texts), prompt=self._prefix, show_progress_bar=False
            )
        prefixed = (
            self._prefix + text if isinstance(text, str) else (self._prefix + text[0], text[1])
            for text in texts
        )
        outputs = [
            self._forward(*np.array(self._tokenize(t), np.int64)[:, None])[0] for t in prefixed
        ]
        if self.classifies:
            return np.array(outputs)
        pools: dict[str, Callable[[Any], Any]] = {
            "mean": lambda rows: rows.mean(axis=0),
            "max": lambda rows: rows.max(axis=0),
            "first": lambda rows: rows[0],
            "last": lambda rows: rows[-1],
        }
        pooled = np.array([o if o.ndim == 1 else pools[self.keys["pooling"]](o) for o in outputs])
        lengths = np.linalg.norm(pooled, axis=1, keepdims=True)
        return pooled / lengths if self.keys["normalize"] else pooled

    def _token_keys(self) -> dict[str, Any]:
        tokenizer = self._read_json("tokenizer_config.json")
        stated = self._read_json("sentence_bert_config.json").get("max_seq_length")
        stated = stated or tokenizer.get("model_max_length")
        limits = [stated if stated and stated <= 1_000_000 else DEFAULT_MAX_TOKENS]
        limits += filter(None, [self.config.get("max_position_embeddings")])
        saved = self._read_json("tokenizer.json").get("truncation") or {}
        side = tokenizer.get("truncation_side") or saved.get("direction", "right").lower()
        return {"max_tokens": int(min(limits))} | ({"truncation": side} if side == "left" else {})

    def _pooling_keys(self) -> dict[str, Any]:
        """Read the pooling from sentence-transformers' files, whose keys changed in version 6."""
        modules, pooling = self._modules(), self._pooling_config()
        if unsupported := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise self._unsupported(f"has a {min(unsupported)} module")
        modes = pooling.get("pooling_mode") or [
            key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
            for key, is_on in pooling.items()
            if key.startswith("pooling_mode_") and is_on
        ]
        mode = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
        if mode not in _POOLINGS:
            raise self._unsupported(f"pools by {mode}")
        return {"pooling": _POOLINGS[mode], "normalize": not modules or "Normalize" in modules}

    def _modules(self) -> dict[str, str]:
        return {m["type"].rpartition(".")[2]: m["path"] for m in self._read_json("modules.json")}

    def _pooling_config(self) -> Any:
        return self._read_json(f"{self._modules().get('Pooling', '1_Pooling')}/config.json")

    def _default_prompt(self) -> str:
        settings = self._read_json("config_sentence_transformers.json")
        return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""

    def _check_case(self) -> None:
        if self._read_json("sentence_bert_config.json").get("do_lower_case"):
            encode = tokens.load_encode_function(self._tokenizer, self.keys["max_tokens"], "right")
            if encode("Word").ids != encode("word").ids:
                raise self._unsupported("lower-cases each text before tokenising it")

    def _unsupported(self, reason: str) -> UsageError:
        return UsageError(
            f"{self.name} {reason}, which a bundle does not support; serve it with its head as a "
            'Python model, "package.module:factory" (docs/pack.md)'
        )

    @cached_property
    def _sentence_transformer(self) -> Any:
        has_files = self._read_json("modules.json") and any(self._folder.glob("*.safetensors"))
        if (
            self.classifies
            or not has_files
            or not importlib.util.find_spec("sentence_transformers")
        ):
            return None
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(str(self._folder), device="cpu", local_files_only=True)

    @cached_property
    def _tokenize(self) -> Callable[[tokens.TextInput], tuple[list[int], list[int]]]:
        """Returns a text's token ids and their types."""
        max_tokens = self.keys["max_tokens"]
        if importlib.util.find_spec("transformers") and self._read_json("tokenizer_config.json"):
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(self._folder)

            def tokenize(text: tokens.TextInput) -> tuple[list[int], list[int]]:
                # Lists, because a second text that is empty would otherwise be left out.
                parts = [[text]] if isinstance(text, str) else [[part] for part in text]
                found = tokenizer(*parts, truncation=True, max_length=max_tokens)
                [ids] = found["input_ids"]
                return ids, found.get("token_type_ids", [[0] * len(ids)])[0]

            return tokenize
        encode = tokens.load_encode_function(
            self._tokenizer, max_tokens, self.keys.get("truncation", "right")
        )
        return lambda text: ((encoding := encode(text)).ids, encoding.type_ids)

    @cached_property
    def _forward(self) -> Callable[[Any, Any], Any]:
        if self._module is not None:
            import torch

            module = torch.no_grad()(self._module)
            return lambda ids, types: module(*map(torch.tensor, (ids, ids * 0 + 1, types))).numpy()
        session = open_session(self._graph.SerializeToString(), CPU, 0, 0)
        names = [tensor.name for tensor in session.get_inputs()]

        def forward(ids: Any, types: Any) -> Any:
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": types}
            return session.run(None, {name: inputs[name] for name in names})[0]

        return forward

    def _load_graph(self, graph: Path | None) -> onnx.ModelProto:
        """Load the graph from copies of its files.

        The hub's cache holds symbolic links, and ONNX does not follow links to external weights.
        """
        scratch = Path(self._scratch.name)
        for pattern in ("", *_WEIGHT_SUFFIXES) if graph else ():
            for file in graph.parent.glob(graph.name + pattern):  # type: ignore[union-attr]
                shutil.copyfile(file, scratch / file.name)
        if sum(file.stat().st_size for file in scratch.iterdir()) > MAX_GRAPH_BYTES:
            raise self._unsupported("needs a graph of over 2 GB")
        try:
            return onnx.load(scratch / "model.onnx")
        except Exception as error:
            raise UsageError(
                f"{self.name}: its graph cannot be read ({error}); is model.onnx_data beside it?"
            ) from None

    def _export_tokenizer(self) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise MissingExtraError(
                f"{self.name} lacks an ONNX file or tokenizer.json, and making one needs PyTorch; "
                "run: pip install torch transformers"
            )
        from transformers import AutoTokenizer

        self._tokenizer = Path(self._scratch.name, "tokenizer.json")
        AutoTokenizer.from_pretrained(self._folder).backend_tokenizer.save(str(self._tokenizer))

    def _export_graph(self) -> Any:
        import torch
        from transformers import AutoModel, AutoModelForSequenceClassification

        model_class = AutoModelForSequenceClassification if self.classifies else AutoModel
        model = (
            model_class.from_pretrained(self._folder, attn_implementation="eager").float().eval()
        )

        reads_types = self.classifies and self.config.get("type_vocab_size", 0) > 1

        class FirstOutput(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(
                self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None
            ) -> Any:
                types = {"token_type_ids": token_type_ids} if reads_types else {}
                return self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]

        module, mask = FirstOutput().eval(), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
        example = {"input_ids": mask * 5, "attention_mask": mask}
        example |= {"token_type_ids": mask * 0} if reads_types else {}
        export_torch(module, example, Path(self._scratch.name, "model.onnx"))
        return module

    def _read_json(self, file: str) -> Any:
        path = self._folder / file
        return json.loads(path.read_bytes()) if path.is_file() else {}


def _download(name: str) -> Path:
    """Download a model from the hub, with only the weights that are needed and never a pickle."""
    from huggingface_hub import snapshot_download

    graphs = [graph + weights for graph in _GRAPH_FILES for weights in ("", *_WEIGHT_SUFFIXES)]
    try:
        folder = Path(snapshot_download(name, allow_patterns=[*_SMALL_FILES, *graphs]))
        if not any((folder / file).is_file() for file in _GRAPH_FILES):
            snapshot_download(name, allow_patterns=["*.safetensors"])
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"{name} is not a local file or folder, and downloading it from the hub, where names "
            "are OWNER/MODEL, failed: "
            f"{reason}"
        ) from None
    return folder
