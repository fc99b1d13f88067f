"""Generating synthetic records from a bundle's statistics, or else from its schema."""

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
from shared_core.toolkit.records import Field, build_fields

MISSING_SHARE = 0.05
"""How often an optional feature is left out, if the bundle has no statistics for it."""

_WORDS = "my card was charged again and the order has still to come so please check what went wrong"


def fields_of(bundle: BundlePath) -> list[Field]:
    """Return the fields of a bundle's records, without loading its model."""
    folder = Folder(bundle)
    return build_fields(read_manifest(folder).record_features, folder, Settings.resolve())


def synthetic_records(
    bundle: BundlePath, count: int, random: np.random.Generator
) -> list[dict[str, Any]]:
    """Generate `count` records. Features are independent, so records vary more than real ones."""
    fields = fields_of(bundle)
    stats_by_name = statistics.features if (statistics := read_statistics(Folder(bundle))) else {}
    columns = []
    for field in fields:
        feature_stats = stats_by_name.get(field.name)
        column = list(_column(field, feature_stats, count, random))
        if field.feature.optional or field.feature.default is not None:
            for row in np.flatnonzero(
                random.random(count) < (feature_stats.missing if feature_stats else MISSING_SHARE)
            ):
                column[row] = None
        columns.append(column)
    names = [field.name for field in fields]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _column(
    field: Field, feature_stats: FeatureStatistics | None, count: int, random: np.random.Generator
) -> Sequence[Any]:
    feature_stats = feature_stats or FeatureStatistics(0)
    drawn: Any
    if field.type == "id":
        return [f"{field.name}-{row}" for row in range(count)]
    if field.type == "text":
        words, lengths = (
            _WORDS.split(),
            random.choice(feature_stats.length_quantiles or [60], count),
        )
        return [" ".join(random.choice(words, int(n) // 3 + 1))[: int(n)] for n in lengths]
    if field.type == "number" and feature_stats.quantiles:
        positions = random.uniform(0, len(feature_stats.quantiles) - 1, count)
        drawn = np.interp(
            positions, np.arange(len(feature_stats.quantiles)), feature_stats.quantiles
        )
        drawn = np.clip(drawn, field.low, field.high)
    elif (
        field.type == "vector" and len(feature_stats.mean) == len(feature_stats.std) == field.width
    ):
        drawn = random.normal(feature_stats.mean, np.abs(feature_stats.std), (count, field.width))
    elif field.type in ("category", "bool") and (total := sum(feature_stats.shares.values())):
        drawn = random.choice(
            list(feature_stats.shares), count, p=np.array([*feature_stats.shares.values()]) / total
        )
        drawn = drawn == "true" if field.type == "bool" else drawn
    else:
        drawn = np.array([field.example(random) for _ in range(count)])
    return drawn.tolist()  # type: ignore[no-any-return]
