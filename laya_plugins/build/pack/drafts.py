"""Writes a model's bundle into a temporary draft folder, and verifies it there."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.build import statistics
from laya_plugins.build.pack import (
    factories,
    hub,
    model_loader,
    parity,
    repack,
    schema,
    templates,
    verification,
)
from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.graph import Unconvertible
from laya_plugins.build.pack.options import PackOptions
from laya_plugins.build.pack.reasons import layout
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Predictions, SourceModel
from laya_plugins.build.pack.text_columns import TextColumns
from laya_plugins.build.pack.text_models import TextModel
from laya_plugins.build.pack.verification import Verification
from laya_plugins.build.windows.definitions import EMPTY_WITHOUT_RECORDS, Definitions
from laya_plugins.errors import UsageError
from shared_core.api.errors import BundleError, LayaError
from shared_core.toolkit.bundles import Kind, Manifest
from shared_core.toolkit.models import categories

log = logging.getLogger("laya_plugins")

MAX_TEXTS = 1000
"""The most sample rows to use with a transformer model."""


def write(
    draft: Path, options: PackOptions, name: str, version: str, previous: Manifest | None
) -> tuple[Verification, dict[str, Any]]:
    """Write and verify the bundle. `previous` is the manifest of the bundle given as `--from`.

    Returns a summary of the verification, and the settings that the bundle needs in order to load.
    Raises `UsageError`, with advice, if the model cannot be converted or its answers differ.
    """
    try:
        return _write(draft, options, name, version, previous)
    except (Unconvertible, parity.ParityError) as error:
        if model_loader.is_factory(options.model):
            raise UsageError(
                f"{error}\nCheck that the model gives a record the same answer in every call "
                "and batch."
            ) from None
        problem = f"cannot convert {error}." if isinstance(error, Unconvertible) else error
        remedy = model_loader.python_model_advice(
            options.model, options.data, options.out, options.label
        )
        raise UsageError(f"{problem}\n{remedy}") from None


def _write(
    draft: Path, options: PackOptions, name: str, version: str, previous: Manifest | None
) -> tuple[Verification, dict[str, Any]]:
    source = _open_source(draft, options)
    sample = DataSample.open(options.data, source.names, options.reading)
    if options.text:
        source.text_columns = TextColumns.parse(options.text, list(sample.frame))
    inputs, rule_columns = schema.match(source, sample, options.label)
    if source.text_columns:
        for text_name in source.text_columns.names:
            sample.keep_literal_strings(text_name)
        if len(sample.frame) > MAX_TEXTS:
            sample = sample.with_rows(sample.frame.sample(MAX_TEXTS, random_state=0).sort_index())
    section = dict(source.write(draft, sample, inputs))
    predictions = _predict_sample(source, sample, inputs)
    optional_windows = _windows_that_may_be_missing(options, previous)
    for column in (column for column in inputs if column.name in optional_windows):
        column.optional = column.optional or _takes_gaps(source, sample, inputs, column)

    classes, kind = options.classes, options.kind
    if previous and not classes:
        classes, kind = (
            repack.inherited_classes(previous.model, source.classes),
            kind or previous.model.kind,
        )
    raw_scores = (
        np.eye(len(source.classes or ())) if predictions.scores is None else predictions.scores
    )
    section |= _describe_outputs(raw_scores, kind or source.kind, classes, source)
    if section["kind"] != "classes":
        section.pop("threshold", None)
    category_values = {
        c.name: c.manifest_values for c in inputs if c.in_model and c.type == "category"
    }
    if category_values and "path" in section:
        categories.stamp(draft / section["path"], category_values)
    features = schema.features(source, inputs, rule_columns)
    templates.write(draft, name, version, section, features)

    try:
        pipeline, summary = verification.verify(
            draft, source, sample, inputs, predictions, options.label
        )
    except BundleError as error:
        if not source.is_converted:
            raise
        raise Unconvertible(f"this model, whose graph does not load ({error.message})") from None
    statistics.write(draft, pipeline, sample.frame, with_rules=False)
    layout.write(draft, pipeline, source.margin, sample.frame)
    if options.gate:  # only now, because it would change the actions that were compared
        templates.write(draft, name, version, section, features, options.gate)
    return summary, dict(source.settings)


def _open_source(draft: Path, options: PackOptions) -> SourceModel:
    is_factory = model_loader.is_factory(options.model)
    if options.files and not is_factory:
        raise UsageError('--files is for a Python model, given as "package.module:factory"')
    if options.encoder and is_factory:
        raise UsageError(
            "--encoder does not apply to a Python model, which receives the raw text; "
            "call the encoder inside your model"
        )
    files = factories.copy_files(options.files, draft) if options.files else []
    source = model_loader.open_model(options.model, draft, files, options.kind, options.prefix)
    if options.encoder:
        source = hub.with_encoder(source, TextModel(os.fspath(options.encoder), options.prefix))
    if (options.text or options.prefix) and source.text is None:
        raise UsageError(
            "--text and --prefix are for a transformer; leave them out, or give --encoder"
        )
    return source


def _predict_sample(
    source: SourceModel, sample: DataSample, inputs: Sequence[InferredColumn]
) -> Predictions:
    """Run the original model on the sample, and report any failure as a `UsageError`."""
    try:
        return verification.run_original(source, sample, inputs)
    except LayaError:
        raise
    except Exception as error:
        names = ", ".join(column.name for column in inputs[:30])
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"the original model fails on the data's columns ({names}): {reason}"
        ) from error


def _windows_that_may_be_missing(options: PackOptions, previous: Manifest | None) -> set[str]:
    """Name the windows that may be given to the model as missing, though the sample has no gap.

    A count is missing only while Redis is down, and a model that never met that would only guess.
    """
    allowed = {w.name: w.optional for w in previous.windowed_features} if previous else {}
    for name, table in Definitions(options.windows).tables.items() if options.windows else ():
        allowed[name] = table.get("optional", table["type"] in EMPTY_WITHOUT_RECORDS)
    return {name for name, is_allowed in allowed.items() if is_allowed}


def _takes_gaps(
    source: SourceModel,
    sample: DataSample,
    inputs: Sequence[InferredColumn],
    column: InferredColumn,
) -> bool:
    """Return whether the original model scores records that lack a column's value."""
    rows = sample.with_rows(sample.frame.head(8).assign(**{column.name: np.nan}))
    try:
        scores = verification.run_original(source, rows, inputs).scores
    except Exception:  # the user's model may refuse in any way
        return False
    return scores is None or bool(np.isfinite(scores).all())


def _describe_outputs(
    raw_scores: Any, kind: Kind | None, classes: Sequence[str] | None, source: SourceModel
) -> dict[str, Any]:
    """Return the keys of `[model]` that describe the outputs, inferring those not specified."""
    width, model_classes, is_kind_inferred = raw_scores.shape[1], source.classes, kind is None
    in_range = bool(np.nanmin(raw_scores) >= -1e-6 and np.nanmax(raw_scores) <= 1 + 1e-6)
    sums_to_one = width == 1 or np.allclose(np.nanmean(raw_scores.sum(axis=1)), 1, atol=1e-3)
    kind = kind or ("labels" if in_range and not sums_to_one else "classes")
    count = 2 if (kind, width) == ("classes", 1) else width
    names = list(
        map(
            str,
            classes
            or model_classes
            or (["score"] if (kind, width) == ("scores", 1) else range(count)),
        )
    )
    if len(names) != count:
        raise UsageError(f"the model gives {count} outputs, but {len(names)} classes are named")
    are_logits = kind != "scores" and not (in_range and (sums_to_one or kind == "labels"))
    are_logits &= not source.is_converted or source.kind == "scores"
    if is_kind_inferred and are_logits and width == 1:
        log.warning(
            "the model's one output is taken as the logit of the second of two classes; "
            "if it is a regression value, give --kind scores"
        )
    section: dict[str, Any] = {"kind": kind, "classes": names}
    if (
        model_classes
        and len(model_classes) == count
        and (model_classes := list(map(str, model_classes))) != names
    ):
        if any(
            name in model_classes and name != model_classes[index]
            for index, name in enumerate(names)
        ):
            raise UsageError(
                f"the model's outputs are {', '.join(model_classes)}; name them in that order"
            )
        section["trained_as"] = model_classes
    return section | ({"scores": "logits"} if are_logits else {})
