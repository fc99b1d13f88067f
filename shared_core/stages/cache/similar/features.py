"""The space of a bundle: which features count towards similarity, and on what scale."""

from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import Manifest
from shared_core.bundle.statistics import Statistics, read_statistics
from shared_core.stages.cache.similar.scale import ScaledColumn, ScaleSample
from shared_core.stages.cache.similar.scale_kernels import EQUAL, MAGNITUDE, NUMBER
from shared_core.stages.cache.similar.space import Space
from shared_core.stages.cache.similar.texts import Embedding, MinHashes, Strings, TextColumn
from shared_core.stages.parse.fields import Field

SAMPLE_ROWS = 198


def space_of(
    folder: Folder,
    manifest: Manifest,
    fields: Sequence[Field],
    load_encoder: Callable[[str, str], Embedding],
    random: np.random.Generator,
) -> Space:
    section, model = manifest.cache, manifest.model
    if not (model.own_actions or any(gate.action for gate in manifest.gate)):
        raise _error("disagreement is counted in actions, and scores give none; add `bands`")
    equal = [field for field in fields if field.feature.match == "exact"]
    loose = [field for field in fields if field.in_model and field not in equal]
    table = [field for field in loose if field.type != "text"]
    texts = [field for field in loose if field.type == "text"]
    if not loose:
        raise _error('every feature of the model has `match = "exact"`; set mode = "exact"')
    if section.encoder and not texts:
        raise _error("`encoder` is for a text that the model reads; remove it")

    def embedding() -> Embedding:
        if section.encoder and section.tokenizer:
            return load_encoder(section.encoder, section.tokenizer)
        return MinHashes(random)

    columns = [column for field in table for column in _columns(field)]
    columns += [ScaledColumn(EQUAL, slot) for f in equal if f.numeric for slot in _slots(f)]
    statistics = read_statistics(folder) if table else None
    return Space(
        columns,
        _sample(statistics, table, fields[-1].slots.stop) if statistics else None,
        [TextColumn(_strings(field), field.feature.mask, embedding()) for field in texts],
        [_keys(field) for field in equal if not field.numeric],
        random,
    )


def _error(what: str) -> BundleError:
    return BundleError(f"{MANIFEST}: cache: {what}")


def _slots(field: Field) -> range:
    return range(field.slot, field.slot + field.width)


def _columns(field: Field) -> list[ScaledColumn]:
    if field.type == "category":
        return [ScaledColumn.category(field.slot, len(field.listed) or field.feature.size)]
    period = getattr(field.feature, "period", None) or 0.0
    numbers = [ScaledColumn(NUMBER, slot, 1, period) for slot in _slots(field)]
    return numbers + [ScaledColumn(MAGNITUDE, field.slot, field.width)] * (field.type == "vector")


def _strings(field: Field) -> Strings:
    return lambda batch, rows: field.strings_in(batch, rows)


def _keys(field: Field) -> Strings:
    return lambda batch, rows: [text and field.key(text) for text in field.strings_in(batch, rows)]


def _sample(statistics: Statistics, fields: Sequence[Field], slots: int) -> ScaleSample | None:
    """Made-up records in which each column has its recorded distribution, if all have one."""
    levels = (np.arange(SAMPLE_ROWS) + 0.5) / SAMPLE_ROWS
    values, effects = np.zeros((SAMPLE_ROWS, slots)), np.zeros(slots)
    for field in fields:
        own = statistics.features.get(field.name)
        if own is None or getattr(field.feature, "period", None):
            return None
        if own.quantiles:
            column = np.array(own.quantiles)[(levels * len(own.quantiles)).astype(int), None]
        elif len(own.mean) == len(own.std) == field.width:
            column = own.mean + np.outer(list(map(NormalDist().inv_cdf, levels)), own.std)
        elif own.shares:
            names = map(str, field.listed) if field.listed else ("false", "true")
            ends = np.cumsum([own.shares.get(name, 0.0) for name in names])
            column = np.searchsorted(ends[:-1], levels)[:, None]
        elif own.missing == 1:
            column = np.array(np.nan)
        else:
            return None
        values[:, field.slots] = column
        effects[field.slots] = own.effect / np.sqrt(field.width)
    return ScaleSample(values, effects)
