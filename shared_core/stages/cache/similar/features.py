"""Building a bundle's similarity space: which features are compared, and on what scale."""

from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest import CacheSection
from shared_core.bundle.statistics import Statistics, read_statistics
from shared_core.stages.cache.inputs import ComparedFields, TextReader, cache_error, slots_of
from shared_core.stages.cache.similar.scale import ScaledColumn, ScaleSample
from shared_core.stages.cache.similar.scale_kernels import EQUAL, MAGNITUDE, NUMBER
from shared_core.stages.cache.similar.space import Space
from shared_core.stages.cache.similar.texts import Embedding, MinHashes, TextColumn
from shared_core.stages.parse.fields import Field

SAMPLE_ROWS = 198


def space_of(
    folder: Folder,
    section: CacheSection,
    compared: ComparedFields,
    slots: int,
    load_encoder: Callable[[str, str], Embedding],
    random: np.random.Generator,
) -> Space:
    """Build the similarity space for a bundle's features, which fill `slots` columns of a batch.

    `load_encoder` takes the file names of a sentence encoder and of its tokenizer.

    Raises:
        BundleError: The `[cache]` keys do not fit the features.
    """
    if section.encoder and not compared.texts:
        raise cache_error("`encoder` is for a text feature, but the model reads none; remove it")

    def embedding() -> Embedding:
        if section.encoder and section.tokenizer:
            return load_encoder(section.encoder, section.tokenizer)
        return MinHashes(random)

    columns = [column for field in compared.tabular for column in _columns(field)]
    columns += [ScaledColumn(EQUAL, slot) for slot in compared.exact_slots]
    statistics = read_statistics(folder) if compared.tabular else None
    return Space(
        columns,
        _sample(statistics, compared.tabular, slots) if statistics else None,
        [TextColumn(TextReader.of(field), embedding()) for field in compared.texts],
        compared.exact_readers,
        random,
    )


def _columns(field: Field) -> list[ScaledColumn]:
    if field.type == "category":
        return [ScaledColumn.category(field.slot, len(field.listed) or field.feature.size)]
    period = getattr(field.feature, "period", None) or 0.0
    numbers = [ScaledColumn(NUMBER, slot, 1, period) for slot in slots_of(field)]
    return numbers + [ScaledColumn(MAGNITUDE, field.slot, field.width)] * (field.type == "vector")


def _sample(statistics: Statistics, fields: Sequence[Field], slots: int) -> ScaleSample | None:
    """Return synthetic records in which each column follows its distribution in `statistics`.

    Returns `None` if a field has no usable distribution.
    """
    levels = (np.arange(SAMPLE_ROWS) + 0.5) / SAMPLE_ROWS
    values, effects = np.zeros((SAMPLE_ROWS, slots)), np.zeros(slots)
    for field in fields:
        recorded = statistics.features.get(field.name)
        if recorded is None or getattr(field.feature, "period", None):
            return None
        if recorded.quantiles:
            column = np.array(recorded.quantiles)[
                (levels * len(recorded.quantiles)).astype(int), None
            ]
        elif len(recorded.mean) == len(recorded.std) == field.width:
            column = recorded.mean + np.outer(list(map(NormalDist().inv_cdf, levels)), recorded.std)
        elif recorded.shares:
            names = map(str, field.listed) if field.listed else ("false", "true")
            cumulative = np.cumsum([recorded.shares.get(name, 0.0) for name in names])
            column = np.searchsorted(cumulative[:-1], levels)[:, None]
        elif recorded.missing == 1:
            column = np.array(np.nan)
        else:
            return None
        values[:, field.slots] = column
        effects[field.slots] = recorded.effect / np.sqrt(field.width)
    return ScaleSample(values, effects)
