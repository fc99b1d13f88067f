"""Hugging Face's sequence classifiers and sentence encoders, from a folder or by name."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from laya_plugins.errors import UsageError
from laya_plugins.packing.columns import Column
from laya_plugins.packing.networks import export_torch
from laya_plugins.packing.source import Frame, Source
from shared_core.extras import MissingExtraError, require
from shared_core.models import tokens
from shared_core.models.onnx_session import CPU, open_session

_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_GRAPHS = ["onnx/model.onnx", "model.onnx"]


class TextModel:
    """A checkpoint as a graph and a tokenizer. Without an ONNX file of its own, it is exported."""

    def __init__(self, name: str | Path) -> None:
        require("text", "tokenizers")
        self._name = name
        self._folder = folder = Path(name) if Path(name).is_dir() else _download(str(name))
        self.config = self._json("config.json")
        self.classifies = any(
            "ForSequenceClassification" in a for a in self.config.get("architectures", ())
        )
        graph = next((folder / file for file in _GRAPHS if (folder / file).is_file()), None)
        self._scratch = tempfile.TemporaryDirectory()
        self._tokenizer = folder / "tokenizer.json"
        self._original = None if graph and self._tokenizer.is_file() else self._export(graph)
        self._graph = onnx.load((graph or Path(self._scratch.name, "model.onnx")).resolve())

        limits = [self._json("sentence_bert_config.json").get("max_seq_length"), 512]
        limits += [
            self._json("tokenizer_config.json").get("model_max_length"),
            self.config.get("max_position_embeddings"),
        ]
        self.keys: dict[str, Any] = {"max_tokens": int(min(filter(None, limits)))}
        if not self.classifies:
            modules = self._json("modules.json")
            self.keys["pooling"] = (
                "first"
                if self._json("1_Pooling/config.json").get("pooling_mode_cls_token")
                else "mean"
            )
            self.keys["normalize"] = not modules or any("Normalize" in m["type"] for m in modules)
            if any("Dense" in module["type"] for module in modules):
                raise UsageError(
                    f"{name} has a Dense layer after its pooling; serve it as a Python model"
                )

    def save(self, folder: Path, file: str) -> None:
        onnx.save(self._graph, folder / file)
        (folder / "tokenizer.json").write_bytes(self._tokenizer.read_bytes())

    def run(self, texts: Sequence[str]) -> Any:
        """Logits or embeddings, from the checkpoint as it came, one text at a time."""
        ids, _ = tokens.Tokenizer(self._tokenizer, self.keys["max_tokens"])(texts)
        run = self._original or self._session()
        outputs = [run(np.array([own], np.int64))[0] for own in ids]
        if not self.classifies:
            outputs = [
                o if o.ndim == 1 else o[0] if self.keys["pooling"] == "first" else o.mean(0)
                for o in outputs
            ]
            outputs = (
                [o / np.linalg.norm(o) for o in outputs] if self.keys["normalize"] else outputs
            )
        return np.array(outputs)

    def _session(self) -> Any:
        session = open_session(self._graph.SerializeToString(), CPU, 0, 0)
        makers: dict[str, Any] = {
            "input_ids": np.asarray,
            "attention_mask": np.ones_like,
            "token_type_ids": np.zeros_like,
        }
        return lambda ids: session.run(
            None, {i.name: makers[i.name](ids) for i in session.get_inputs()}
        )[0]

    def _export(self, graph: Path | None) -> Any:
        try:
            import torch
            import transformers
        except ImportError:
            raise MissingExtraError(
                f"{self._name} lacks an ONNX file or tokenizer.json, and making one needs PyTorch; "
                "run: pip install torch transformers"
            ) from None
        scratch = Path(self._scratch.name)
        self._tokenizer = scratch / "tokenizer.json"
        transformers.AutoTokenizer.from_pretrained(self._folder).backend_tokenizer.save(
            str(self._tokenizer)
        )
        if graph:
            return None
        kind = (
            transformers.AutoModelForSequenceClassification
            if self.classifies
            else transformers.AutoModel
        )
        model = kind.from_pretrained(self._folder, attn_implementation="eager").float().eval()

        class Plain(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, input_ids: Any, attention_mask: Any) -> Any:
                return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

        plain, mask = Plain().eval(), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
        export_torch(plain, {"input_ids": mask * 5, "attention_mask": mask}, scratch / "model.onnx")
        return lambda ids: (
            plain(torch.tensor(ids), torch.ones(ids.shape, dtype=torch.int64)).detach().numpy()
        )

    def _json(self, file: str) -> Any:
        path = self._folder / file
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}


def _download(name: str) -> Path:
    """Only the weights that are needed, and never a pickle."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=[*_SMALL_FILES, *_GRAPHS]))
        if not any((folder / file).is_file() for file in _GRAPHS):
            snapshot_download(name, allow_patterns=["*.safetensors"])
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"{name} is no file or folder here, and the hub does not give it: {reason}"
        ) from None
    return folder


def classifier(name: str | Path) -> Source:
    model = TextModel(name)
    if not model.classifies:
        raise UsageError(f"{name} is not a sequence classifier; give it as the encoder of a head")

    def write(folder: Path, frame: Frame, columns: Sequence[Column]) -> dict[str, Any]:
        model.save(folder, "model.onnx")
        return {"path": "model.onnx"}

    labels = model.config.get("id2label") or {"0": "0", "1": "1"}
    kinds: dict[str, Any] = {"multi_label_classification": "labels", "regression": "scores"}
    return Source(
        predict=lambda frame, columns: model.run(frame[columns[0].name].fillna("").tolist()),
        write=write,
        kind=kinds.get(
            model.config.get("problem_type"), "classes" if len(labels) > 1 else "scores"
        ),
        classes=[labels[key] for key in sorted(labels, key=int)],
        text={"tokenizer": "tokenizer.json", **model.keys},
    )


def behind_encoder(head: Source, name: str | Path) -> Source:
    """`head` takes a text's embedding in that column's place, beside any other features."""
    encoder = TextModel(name)
    size = int(encoder.run([""]).shape[1])
    known: dict[str, Any] = {}

    def embedded(frame: Frame, columns: Sequence[Column]) -> tuple[Frame, list[Column]]:
        [text] = [column for column in columns if column.type == "text"]
        texts = frame[text.name].fillna("").tolist()
        if new := list(set(texts) - known.keys()):
            known.update(zip(new, encoder.run(new), strict=True))
        vector = Column(text.name, "vector", optional=False, size=size, in_model=True)
        return frame.assign(**{text.name: [known[t] for t in texts]}), [
            vector if c is text else c for c in columns
        ]

    def write(folder: Path, frame: Frame, columns: Sequence[Column]) -> Any:
        encoder.save(folder, "encoder.onnx")
        return head.write(folder, *embedded(frame[:2], columns))

    return Source(
        predict=lambda frame, columns: head.predict(*embedded(frame, columns)),
        write=write,
        kind=head.kind,
        classes=head.classes,
        width=head.width and head.width - size + 1,
        text={"tokenizer": "tokenizer.json", "encoder": "encoder.onnx", **encoder.keys},
    )
