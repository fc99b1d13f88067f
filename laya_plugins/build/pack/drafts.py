"""From a model and a sample to a proven bundle, in a draft folder."""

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
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Predictions, Source
from laya_plugins.build.pack.verification import Verification
from laya_plugins.errors import UsageError
from shared_core.api.errors import BundleError, LayaError
from shared_core.toolkit.bundles import Kind, Manifest
from shared_core.toolkit.models import categories

log = logging.getLogger("laya_plugins")

MAX_TEXTS = 1000
"""Of a sample for a transformer."""


def write(
    draft: Path, request: PackOptions, name: str, version: str, old: Manifest | None
) -> tuple[Verification, dict[str, Any]]:
    """Returns what the proof covered, and the settings that the bundle needs to load."""
    try:
        return _write(draft, request, name, version, old)
    except (Unconvertible, parity.Difference) as error:
        if model_loader.is_factory(request.model):
            raise UsageError(
                f"{error}\nCheck that the model answers a record alike in any call and batch."
            ) from None
        problem = f"cannot convert {error}." if isinstance(error, Unconvertible) else error
        remedy = model_loader.as_python_model(
            request.model, request.data, request.out, request.label
        )
        raise UsageError(f"{problem}\n{remedy}") from None


def _write(
    draft: Path, request: PackOptions, name: str, version: str, old: Manifest | None
) -> tuple[Verification, dict[str, Any]]:
    source = _open(draft, request)
    sample = DataSample.open(request.data, source.names, request.reading)
    inputs, others = schema.match(source, sample, request.label)
    if source.text is not None:
        sample.keep_spellings(next(column.name for column in inputs if column.type == "text"))
        if len(sample.frame) > MAX_TEXTS:
            sample = sample.with_rows(sample.frame.sample(MAX_TEXTS, random_state=0).sort_index())
    section = dict(source.write(draft, sample, inputs))
    answers = _ask(source, sample, inputs)

    classes, kind = request.classes, request.kind
    if old and not classes:
        classes, kind = repack.classes_after(old.model, source.classes), kind or old.model.kind
    raw = np.eye(len(source.classes or ())) if answers.scores is None else answers.scores
    section |= _describe(raw, kind or source.kind, classes, source)
    if section["kind"] != "classes":
        section.pop("threshold", None)
    coded = {c.name: c.listed for c in inputs if c.in_model and c.type == "category"}
    if coded and "path" in section:
        categories.stamp(draft / section["path"], coded)
    templates.write(draft, name, version, section, schema.features(source, inputs, others))

    try:
        pipeline, evidence = verification.verify(
            draft, source, sample, inputs, answers, request.label
        )
    except BundleError as error:
        if not source.is_converted:
            raise
        raise Unconvertible(f"this model, whose graph does not load ({error.message})") from None
    statistics.write(draft, pipeline, sample.frame, with_rules=False)
    return evidence, dict(source.settings)


def _open(draft: Path, request: PackOptions) -> Source:
    is_factory = model_loader.is_factory(request.model)
    if request.files and not is_factory:
        raise UsageError('--files is for a Python model, given as "package.module:factory"')
    if request.encoder and is_factory:
        raise UsageError("a Python model is given the text itself; have it call its own encoder")
    files = factories.copy_files(request.files, draft) if request.files else []
    source = model_loader.open_model(request.model, draft, files, request.kind)
    return hub.behind_encoder(source, os.fspath(request.encoder)) if request.encoder else source


def _ask(source: Source, sample: DataSample, inputs: Sequence[InferredColumn]) -> Predictions:
    try:
        return verification.ask(source, sample, inputs)
    except LayaError:
        raise
    except Exception as error:
        names = ", ".join(column.name for column in inputs[:30])
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"the model itself fails on the data's columns ({names}): {reason}"
        ) from error


def _describe(
    raw: Any, kind: Kind | None, classes: Sequence[str] | None, source: Source
) -> dict[str, Any]:
    """The keys of `[model]` that say what its outputs are."""
    width, own, is_guess = raw.shape[1], source.classes, kind is None
    in_range = bool(np.nanmin(raw) >= -1e-6 and np.nanmax(raw) <= 1 + 1e-6)
    sums_to_one = width == 1 or np.allclose(np.nanmean(raw.sum(axis=1)), 1, atol=1e-3)
    kind = kind or ("labels" if in_range and not sums_to_one else "classes")
    count = 2 if (kind, width) == ("classes", 1) else width
    names = list(
        map(str, classes or own or (["score"] if (kind, width) == ("scores", 1) else range(count)))
    )
    if len(names) != count:
        raise UsageError(f"the model gives {count} outputs, but {len(names)} classes are named")
    are_logits = kind != "scores" and not (in_range and (sums_to_one or kind == "labels"))
    are_logits &= not source.is_converted or source.kind == "scores"
    if is_guess and are_logits and width == 1:
        log.warning(
            "the model's one output is taken as the logit of the second of two classes; "
            "if it is a quantity, give --kind scores"
        )
    section: dict[str, Any] = {"kind": kind, "classes": names}
    if own and len(own) == count and (own := list(map(str, own))) != names:
        if any(name in own and name != own[at] for at, name in enumerate(names)):
            raise UsageError(f"the model's outputs are {', '.join(own)}; name them in that order")
        section["trained_as"] = own
    return section | ({"scores": "logits"} if are_logits else {})
