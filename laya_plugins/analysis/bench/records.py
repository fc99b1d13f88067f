"""Records to send: made up from a bundle's statistics, or else from its schema."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import (
    BundlePath,
    FeatureStatistics,
    Folder,
    read_manifest,
    read_statistics,
)
from shared_core.toolkit.records import Field, lay_out

MISSING_SHARE = 0.05
"""Of a feature that may be missing, where no statistics say."""

_WORDS = "my card was charged again and the order has still to come so please check what went wrong"


def fields_of(bundle: BundlePath) -> list[Field]:
    folder = Folder(bundle)
    return lay_out(read_manifest(folder).record_features, folder, Settings.resolve())


def made_up(bundle: BundlePath, count: int, random: np.random.Generator) -> list[dict[str, Any]]:
    """Each feature is drawn by itself, so the records are less alike than real ones."""
    fields = fields_of(bundle)
    known = statistics.features if (statistics := read_statistics(Folder(bundle))) else {}
    columns = []
    for field in fields:
        own = known.get(field.name)
        column = list(_column(field, own, count, random))
        if field.feature.optional or field.feature.default is not None:
            for row in np.flatnonzero(
                random.random(count) < (own.missing if own else MISSING_SHARE)
            ):
                column[row] = None
        columns.append(column)
    names = [field.name for field in fields]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _column(
    field: Field, own: FeatureStatistics | None, count: int, random: np.random.Generator
) -> Sequence[Any]:
    own = own or FeatureStatistics(0)
    drawn: Any
    if field.type == "id":
        return [f"{field.name}-{row}" for row in range(count)]
    if field.type == "text":
        words, lengths = _WORDS.split(), random.choice(own.length_quantiles or [60], count)
        return [" ".join(random.choice(words, int(n) // 3 + 1))[: int(n)] for n in lengths]
    if field.type == "number" and own.quantiles:
        places = random.uniform(0, len(own.quantiles) - 1, count)
        drawn = np.interp(places, np.arange(len(own.quantiles)), own.quantiles)
        drawn = np.clip(drawn, field.low, field.high)
    elif field.type == "vector" and len(own.mean) == len(own.std) == field.width:
        drawn = random.normal(own.mean, np.abs(own.std), (count, field.width))
    elif field.type in ("category", "bool") and (total := sum(own.shares.values())):
        drawn = random.choice(list(own.shares), count, p=np.array([*own.shares.values()]) / total)
        drawn = drawn == "true" if field.type == "bool" else drawn
    else:
        drawn = np.array([field.example(random) for _ in range(count)])
    return drawn.tolist()  # type: ignore[no-any-return]
