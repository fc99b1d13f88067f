"""Hugging Face's sequence classifiers and sentence encoders, from a folder or by name."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Predictions, Source
from laya_plugins.build.pack.text_models import TextModel
from laya_plugins.errors import UsageError


def classifier(name: str | Path) -> Source:
    model = TextModel(name)
    if not model.classifies:
        raise UsageError(f"{name} is not a sequence classifier; give it as the encoder of a head")

    def write(
        folder: Path, sample: DataSample, columns: Sequence[InferredColumn]
    ) -> dict[str, Any]:
        model.save(folder, "model.onnx")
        return {"path": "model.onnx"}

    labels = model.config.get("id2label") or {"0": "0", "1": "1"}
    kinds: dict[str, Any] = {"multi_label_classification": "labels", "regression": "scores"}
    return Source(
        answer=lambda sample, columns: Predictions(model.run(sample.texts(columns[0]))),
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

    def embedded(
        sample: DataSample, columns: Sequence[InferredColumn]
    ) -> tuple[DataSample, list[InferredColumn]]:
        [text] = [column for column in columns if column.type == "text"]
        texts = sample.texts(text)
        if new := [one for one in dict.fromkeys(texts) if one not in known]:
            known.update(zip(new, encoder.run(new), strict=True))
        vector = InferredColumn(text.name, "vector", optional=False, size=size, in_model=True)
        frame = sample.frame.assign(**{text.name: [known[one] for one in texts]})
        with_vector = [vector if column is text else column for column in columns]
        return dataclasses.replace(sample, frame=frame, matrix=None), with_vector

    def write(folder: Path, sample: DataSample, columns: Sequence[InferredColumn]) -> Any:
        encoder.save(folder, "encoder.onnx")
        return head.write(folder, *embedded(sample, columns))

    if head.width and head.width < size:
        raise UsageError(
            f"{name} gives {size} numbers for a text, and the model takes {head.width}; "
            "name the encoder that it was trained on"
        )
    return Source(
        answer=lambda sample, columns: head.answer(*embedded(sample, columns)),
        write=write,
        kind=head.kind,
        classes=head.classes,
        width=head.width and head.width - size + 1,
        text={"tokenizer": "tokenizer.json", "encoder": "encoder.onnx", **encoder.keys},
    )
