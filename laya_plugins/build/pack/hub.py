"""Wraps Hugging Face sequence classifiers and sentence encoders, from a folder or the hub."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Predictions, SourceModel
from laya_plugins.build.pack.text_models import TextModel
from laya_plugins.errors import UsageError


def classifier(name: str | Path, prefix: str | None = None) -> SourceModel:
    """Load a sequence classifier from a folder or by its name on the hub."""
    model = TextModel(name, prefix)
    if not model.classifies:
        raise UsageError(
            f"{name} is not a sequence classifier; if it is a sentence encoder, give it as "
            "--encoder, with a model that was trained on its embeddings"
        )

    def write(
        folder: Path, sample: DataSample, columns: Sequence[InferredColumn]
    ) -> dict[str, Any]:
        model.save(folder, "model.onnx")
        return {"path": "model.onnx"}

    labels = model.config.get("id2label") or {"0": "0", "1": "1"}
    kinds: dict[str, Any] = {"multi_label_classification": "labels", "regression": "scores"}
    source = SourceModel(
        predict=lambda sample, columns: Predictions(model.run(_inputs(source, sample, columns))),
        write=write,
        kind=kinds.get(
            model.config.get("problem_type"), "classes" if len(labels) > 1 else "scores"
        ),
        classes=[labels[key] for key in sorted(labels, key=int)],
        text={"tokenizer": "tokenizer.json", **model.keys},
    )
    return source


def with_encoder(head: SourceModel, encoder: TextModel) -> SourceModel:
    """Put a sentence encoder in front of `head`.

    The head receives the text's embedding in place of the text column, with any other features.
    """
    size = int(encoder.run(["a"]).shape[1])
    embeddings: dict[Any, Any] = {}

    def with_embeddings(
        sample: DataSample, columns: Sequence[InferredColumn]
    ) -> tuple[DataSample, list[InferredColumn]]:
        assert source.text_columns
        (name, *companions), texts = source.text_columns.names, _inputs(source, sample, columns)
        if new_texts := [text for text in dict.fromkeys(texts) if text not in embeddings]:
            embeddings.update(zip(new_texts, encoder.run(new_texts), strict=True))
        vector = InferredColumn(name, "vector", optional=False, size=size, in_model=True)
        frame = sample.frame.assign(**{name: [embeddings[text] for text in texts]})
        with_vector = [vector if c.name == name else c for c in columns if c.name not in companions]
        return dataclasses.replace(sample, frame=frame, matrix=None), with_vector

    def write(folder: Path, sample: DataSample, columns: Sequence[InferredColumn]) -> Any:
        encoder.save(folder, "encoder.onnx")
        return head.write(folder, *with_embeddings(sample, columns))

    if head.width and head.width < size:
        raise UsageError(
            f"{encoder.name} gives {size} numbers for a text, and the model takes {head.width}; "
            "name the encoder that it was trained on"
        )
    source = SourceModel(
        predict=lambda sample, columns: head.predict(*with_embeddings(sample, columns)),
        write=write,
        kind=head.kind,
        classes=head.classes,
        width=head.width and head.width - size + 1,
        text={"tokenizer": "tokenizer.json", "encoder": "encoder.onnx", **encoder.keys},
    )
    return source


def _inputs(source: SourceModel, sample: DataSample, columns: Sequence[InferredColumn]) -> Any:
    assert source.text_columns
    names = source.text_columns.names
    return source.text_columns.inputs({c.name: sample.texts(c) for c in columns if c.name in names})
