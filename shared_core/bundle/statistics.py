"""`stats.json`: what a bundle's sample was like. `pack` writes it, and a bundle may have none."""

import msgspec

from shared_core.bundle.features import Finite
from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest import Share

FILE = "stats.json"
FORMAT = 1


class FeatureStatistics(msgspec.Struct, frozen=True, omit_defaults=True):
    effect: Finite
    """How far the scores move, on average, when the feature is shuffled among records."""
    missing: Share = 0.0
    quantiles: list[Finite] = []
    """Of a number, from 1% to 99%."""
    shares: dict[str, Share] = {}
    """Of a category's values, or of "false" and "true"."""
    mean: list[Finite] = []
    std: list[Finite] = []
    """Of each element of a vector."""
    length_quantiles: list[Finite] = []
    """Of a text, in characters."""


class Statistics(msgspec.Struct, frozen=True):
    format: int
    rows: int
    actions: dict[str, Share]
    features: dict[str, FeatureStatistics]
    with_rules: bool = False
    """Whether `actions` are those of the whole bundle, and not of its model alone."""


def read_statistics(folder: Folder) -> Statistics | None:
    return folder.versioned(FILE, Statistics, FORMAT)
