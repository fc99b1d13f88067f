"""Encoding records as network inputs, with the same parser and encoder that serving uses."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from laya_plugins.build.train.network import Ramps
from laya_plugins.errors import UsageError
from shared_core.api.settings import Settings
from shared_core.toolkit.batches import Shape
from shared_core.toolkit.bundles import Folder, read_manifest
from shared_core.toolkit.records import NumberEncoder, Parser, build_fields
from shared_core.toolkit.windows import Number, Windowed

RAMPS_PER_NUMBER = 8
VECTOR_RANGE_STDS = 4


def as_given(feature: Any) -> Any:
    """Return a window as the plain number that training data has for it, and others unchanged."""
    if not isinstance(feature, Windowed):
        return feature
    keys = set(Number.__struct_fields__) & set(Windowed.__struct_fields__)
    return Number(**{key: getattr(feature, key) for key in keys})


class NetworkInputs:
    """Encodes records for the model features that a bundle's manifest declares."""

    def __init__(self, bundle: Path) -> None:
        folder, settings = Folder(bundle), Settings.resolve()
        self.manifest = read_manifest(folder)
        model_features = list(map(as_given, self.manifest.model_features))
        self._fields = fields = build_fields(model_features, folder, settings)
        self._parser = Parser(fields, Shape(fields[-1].slots.stop), settings)
        self._encode = NumberEncoder(self._fields, np.float32, {})
        self.width = self._encode.width
        self.categories = {field.name: field.listed for field in fields if field.listed}

    def encode(self, frame: pd.DataFrame, source: str) -> torch.Tensor:
        """Encode `frame`. An invalid record raises `UsageError`, with `source` in the message."""
        batch = self._parser.many(frame)
        for row, problem in sorted(batch.problems.items())[:1]:
            more = f" ({len(batch.problems):,} are invalid)" * (len(batch.problems) > 1)
            raise UsageError(f"{source}: record {frame.index[row] + 1}: {problem.text}{more}")
        return torch.from_numpy(self._encode(batch, np.arange(len(batch))))

    def examples(self) -> torch.Tensor:
        """Return a few encoded synthetic records, as example inputs for the ONNX export."""
        return torch.from_numpy(self._encode(self._parser.examples(16), np.arange(16)))

    def ramps(self, encoded: torch.Tensor) -> Ramps:
        """Build the network's first layer from the encoded training data.

        A number gets one ramp between each pair of neighbouring quantiles. Each element of a vector
        gets one ramp that spans its values.
        """
        rows: list[tuple[int, float, float, float]] = []
        optional, first = [], 0
        for field in self._fields:
            columns = range(first, first := first + self._encode.widths[field.name])
            optional += [columns[0]] * field.may_be_missing
            for column in columns:
                present = encoded[:, column][encoded[:, column].isfinite()].numpy()
                edges, height = _edges(field.type, present if len(present) else np.zeros(1))
                rows += [(column, a, 1 / (b - a), height) for a, b in itertools.pairwise(edges)]
        column_indices, starts, slopes, heights = map(torch.tensor, zip(*rows, strict=True))
        return Ramps(
            columns=column_indices,
            starts=starts.float(),
            slopes=slopes.float(),
            heights=heights.float(),
            optional=torch.tensor(optional, dtype=torch.int64),
        )


def _edges(kind: str, present: NDArray[Any]) -> tuple[Sequence[float], float]:
    if kind == "vector":
        half_range = VECTOR_RANGE_STDS * (float(present.std()) or 1.0)
        return [
            float(present.mean()) - half_range,
            float(present.mean()) + half_range,
        ], VECTOR_RANGE_STDS
    edges = np.unique(present) if kind == "number" else np.array([0.0, 1.0])
    if len(edges) > RAMPS_PER_NUMBER + 1:
        levels = np.linspace(0, 1, RAMPS_PER_NUMBER + 1)
        # Add quantiles of the distinct values too. Otherwise, if most records had the same value,
        # every edge would be at that value.
        tails = np.quantile(edges, levels[::2], method="nearest")
        edges = np.union1d(np.quantile(present, levels, method="nearest"), tails)
    edges = edges[np.append(True, np.diff(edges) > 1e-6)]
    return (edges.tolist() if len(edges) > 1 else [float(edges[0]), float(edges[0]) + 1]), 1.0
