"""Training a router: a pretrained sentence encoder, a small head, and a gate for unknown requests.

The head is packed like a user's own, so the bundle gets the same proof and self-test.
"""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from laya_plugins.analysis.evaluation.confidence import suggest_gate
from laya_plugins.analysis.evaluation.scope import OUT_OF_SCOPE
from laya_plugins.build.pack import fitted, hub
from laya_plugins.build.pack.columns import InferredColumn, infer
from laya_plugins.build.pack.options import PackOptions
from laya_plugins.build.pack.sample import DataSample, to_frame
from laya_plugins.build.pack.text_columns import TextColumns
from laya_plugins.build.pack.text_models import TextModel
from laya_plugins.build.train import features, metrics, router_head, targets
from laya_plugins.build.train.config import TrainingConfig
from laya_plugins.errors import UsageError
from shared_core.toolkit.records import fold

log = logging.getLogger("laya_plugins")

REVIEW = "review"
OUT_OF_SCOPE_CAUGHT = 0.95
"""With no target, the gate sends at least this share of out-of-scope examples to review."""
PREFIXES = {"e5-": "query: "}
"""For encoders that need a prefix and whose files do not say so, by a part of their name."""


def train_router(
    request: PackOptions,
    out_of_scope: Any,
    drop: Sequence[str],
    class_weights: Any,
    config: TrainingConfig,
    has_target: bool,
) -> tuple[PackOptions, dict[str, Any]]:
    """Train on `request.data`. Returns what to pack, and the metrics on the validation rows.

    `has_target` says whether the user chose the gate's share or its error rate.
    """
    label = str(request.label)
    frame = targets.with_columns(to_frame(request.data, None, sys.maxsize), [label], "the data")
    texts = _text_columns(frame, request.text, [label, *drop])
    others = features.choose(frame, [label], drop, texts.names)
    frame = frame[[*texts.names, *(column.name for column in others), label]]
    if out_of_scope is not None:
        frame = _with_out_of_scope(frame, out_of_scope, texts, label)
    classes = targets.classes_in(frame[label])
    labels, others = targets.codes(frame[label], classes), [c for c in others if c.in_model]
    features.warn_of_leaks(frame, others, labels, np.random.default_rng(config.seed))
    weights = np.ones(len(classes))
    if class_weights:
        weights = targets.weights(class_weights, labels, classes)

    for column in (column for column in others if column.type == "bool"):  # a file has strings
        frame[column.name] = [n if np.isnan(n) else bool(n) for n in column.numbers(frame).flat]
    sample = DataSample(frame.reset_index(drop=True), preserves_none=False)
    strings = texts.inputs({name: sample.texts(_input(name, "text")) for name in texts.names})
    encoder = _open_encoder(str(request.encoder), request.prefix)
    groups, distinct = pd.factorize(np.array(strings, object))
    if len(distinct) < 10:
        raise UsageError(
            f"{texts.names[0]!r} has under 10 distinct texts; name another with --text"
        )
    embeddings = _embed(encoder, distinct.tolist())[groups]
    inputs = np.hstack([embeddings, sample.as_array(others)]) if others else embeddings
    columns = [_input(texts.names[0], "vector", embeddings.shape[1]), *others]
    head = router_head.fit(inputs, columns, labels, groups, weights, config)

    source = hub.with_encoder(fitted.source(head.model), encoder)
    source.names, source.classes = [column.name for column in columns], classes
    source.text_columns = texts
    truth = labels[head.validation_rows]
    gate, gate_figures = _gate(head.probabilities, truth, classes, config, has_target)
    summary = {"head": "classes", "encoder": str(request.encoder), "validation_rows": len(truth)}
    data = sample.frame.drop(columns=label)
    packed = request._replace(
        model=source, data=data, label=None, encoder=None, text=None, prefix=None, gate=gate
    )
    return packed, summary | metrics.of_classes(head.probabilities, truth) | gate_figures


def _input(name: str, kind: str, size: int = 1) -> InferredColumn:
    return InferredColumn(name, kind, optional=False, size=size, in_model=True)


def _text_columns(frame: pd.DataFrame, text: Any, unused: Sequence[str]) -> TextColumns:
    """Return the columns that the user named, or else all columns of free text, joined."""
    names = [name for name in frame if name not in unused]
    if text:
        if (texts := TextColumns.parse(text, names)).pair:
            raise UsageError("an encoder reads one text, not a pair; to join columns, write a+b")
        return texts
    found = [name for name in names if infer(name, frame[name]).type == "text"]
    if not (found := found or [name for name in names if len(names) == 1 or fold(name) == "text"]):
        raise UsageError("no column looks like free text; name it with --text")
    return TextColumns(tuple(found))


def _with_out_of_scope(frame: pd.DataFrame, data: Any, texts: TextColumns, label: str) -> Any:
    """Add the examples as a class. A column that they lack is sampled, so that it tells nothing."""
    examples = to_frame(data, None, sys.maxsize)
    if len(examples.columns) == 1 and examples.columns[0] not in frame:
        examples.columns = texts.names[-1:]
    if not set(texts.names) & set(examples):
        raise UsageError(
            f"--out-of-scope has no column {texts.names[-1]!r}; name it as in the data"
        )
    if len(examples) < targets.MIN_ROWS_PER_CLASS:
        raise UsageError(
            f"--out-of-scope has too few rows; give {targets.MIN_ROWS_PER_CLASS} or more"
        )
    rows = frame.sample(len(examples), replace=True, random_state=0).reset_index(drop=True)
    rows[texts.names] = ""
    for name in frame.columns.intersection(examples.columns):
        rows[name] = examples[name]
    return pd.concat([frame, rows.assign(**{label: OUT_OF_SCOPE})], ignore_index=True)


def _open_encoder(name: str, prefix: str | None) -> TextModel:
    if prefix is None:
        prefix = next((text for part, text in PREFIXES.items() if part in name.lower()), None)
    if (encoder := TextModel(name, prefix)).classifies:
        raise UsageError(
            f"{name} is a classifier, not a sentence encoder; `pack` serves it as it is"
        )
    return encoder


def _embed(encoder: TextModel, texts: list[str]) -> NDArray[np.float32]:
    console, starts = Console(stderr=True), range(0, len(texts), 64)
    bar = track(
        starts, "embedding", console=console, transient=True, disable=not console.is_terminal
    )
    return np.concatenate(
        [encoder.run(texts[start : start + 64]) for start in bar], dtype=np.float32
    )


def _gate(
    scores: NDArray[Any],
    truth: NDArray[Any],
    classes: Sequence[str],
    config: TrainingConfig,
    has_target: bool,
) -> tuple[dict[str, str] | None, dict[str, Any]]:
    """Return a gate for unsure and out-of-scope requests, and its effect on the validation rows."""
    unknown = classes.index(OUT_OF_SCOPE) if OUT_OF_SCOPE in classes else -1
    best, is_known = scores.argmax(axis=1), truth != unknown
    scores = scores * (best != unknown)[:, None]  # so that any threshold sends those to review
    confidence, threshold = scores.max(axis=1), 0.0
    rows = is_known | (config.target_error is not None)
    goals = None, config.target_error, config.review_share
    if suggestion := suggest_gate(scores[rows], best[rows], truth[rows], classes, *goals):
        threshold = float(suggestion["when"].split()[-1]) * bool(suggestion["review_share"])
    elif config.target_error is not None:
        raise UsageError(
            f"no gate keeps errors within {config.target_error:g}; raise --target-error"
        )
    if not (has_target or is_known.all()):
        needed = np.quantile(confidence[~is_known], OUT_OF_SCOPE_CAUGHT, method="higher")
        threshold = max(threshold, np.ceil(needed * 1e4) / 1e4)

    conditions = [f"confidence < {threshold:g}"] if threshold else []
    is_reviewed = (confidence < threshold) | (best == unknown)
    if threshold and unknown >= 0:
        conditions.append(f"p.{OUT_OF_SCOPE} >= {threshold:g}")
        is_reviewed |= scores[:, unknown] >= threshold
    figures: dict[str, Any] = {
        "suggested_gate": " || ".join(conditions) or None,
        "set_aside": float(is_reviewed[is_known].mean()),
        "error_rate_when_routed": float(
            ((best != truth) & ~is_reviewed).sum() / max((~is_reviewed).sum(), 1)
        ),
    }
    if not is_known.all():
        figures["out_of_scope_set_aside"] = float(is_reviewed[~is_known].mean())
    action = next((name for name in classes if fold(name) == REVIEW), REVIEW)
    gate = {"when": figures["suggested_gate"], "action": action, "flag": "unsure"}
    return gate if conditions else None, figures
