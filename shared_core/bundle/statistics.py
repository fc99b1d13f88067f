"""The optional `stats.json`: statistics of the sample data that a bundle was packed with."""

import msgspec

from shared_core.bundle.features import Finite
from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest import Share

FILE = "stats.json"
FORMAT = 1


class FeatureStatistics(msgspec.Struct, frozen=True, omit_defaults=True):
    """The distribution of one feature. Its type decides which fields are filled in."""

    effect: Finite
    """How far the scores move, on average, when the feature is shuffled among records."""
    missing: Share = 0.0
    quantiles: list[Finite] = []
    """For a number, the quantiles from 1% to 99%."""
    shares: dict[str, Share] = {}
    """For a category, the share of each value. For a bool, the shares of "false" and "true"."""
    mean: list[Finite] = []
    std: list[Finite] = []
    """For a vector, `mean` and `std` have one entry for each element."""
    length_quantiles: list[Finite] = []
    """For a text, the quantiles of its length in characters."""


class Statistics(msgspec.Struct, frozen=True):
    """The contents of `stats.json`."""

    format: int
    rows: int
    actions: dict[str, Share]
    features: dict[str, FeatureStatistics]
    with_rules: bool = False
    """Whether `actions` was measured with the rules and gates, rather than with the model alone."""


def read_statistics(folder: Folder) -> Statistics | None:
    """Read the bundle's `stats.json`, or return None if it has none."""
    return folder.read_optional_json(FILE, Statistics, FORMAT)
