"""Records as a network's inputs, through the very parser and encoder that will serve it."""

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
from shared_core.toolkit.records import NumberEncoder, Parser, lay_out

RAMPS_A_NUMBER = 8
VECTOR_SPREADS = 4


class NetworkInputs:
    def __init__(self, bundle: Path) -> None:
        folder, settings = Folder(bundle), Settings.resolve()
        self.manifest = read_manifest(folder)
        read = [own for own in self.manifest.record_features if own.in_model]
        self._fields = fields = lay_out(read, folder, settings)
        self._parser = Parser(fields, Shape(fields[-1].slots.stop, 0, 0, 0, 0, 0, 0), settings)
        self._encode = NumberEncoder(self._fields, np.float32, {})
        self.width = self._encode.width
        self.categories = {field.name: field.listed for field in fields if field.listed}

    def of(self, frame: pd.DataFrame, what: str) -> torch.Tensor:
        batch = self._parser.many(frame)
        for row, problem in sorted(batch.problems.items())[:1]:
            more = f" ({len(batch.problems):,} are invalid)" * (len(batch.problems) > 1)
            raise UsageError(f"{what}: record {frame.index[row] + 1}: {problem.text}{more}")
        return torch.from_numpy(self._encode(batch, np.arange(len(batch))))

    def examples(self) -> torch.Tensor:
        return torch.from_numpy(self._encode(self._parser.examples(16), np.arange(16)))

    def ramps(self, encoded: torch.Tensor) -> Ramps:
        """A number's are between its quantiles. A vector's element has one, across its values."""
        rows: list[tuple[int, float, float, float]] = []
        optional, first = [], 0
        for field in self._fields:
            columns = range(first, first := first + self._encode.widths[field.name])
            optional += [columns[0]] * field.may_be_missing
            for column in columns:
                known = encoded[:, column][encoded[:, column].isfinite()].numpy()
                edges, height = _edges(field.type, known if len(known) else np.zeros(1))
                rows += [(column, a, 1 / (b - a), height) for a, b in itertools.pairwise(edges)]
        places, starts, slopes, heights = map(torch.tensor, zip(*rows, strict=True))
        return Ramps(
            columns=places,
            starts=starts.float(),
            slopes=slopes.float(),
            heights=heights.float(),
            optional=torch.tensor(optional, dtype=torch.int64),
        )


def _edges(kind: str, known: NDArray[Any]) -> tuple[Sequence[float], float]:
    if kind == "vector":
        reach = VECTOR_SPREADS * (float(known.std()) or 1.0)
        return [float(known.mean()) - reach, float(known.mean()) + reach], VECTOR_SPREADS
    edges = np.unique(known) if kind == "number" else np.array([0.0, 1.0])
    if len(edges) > RAMPS_A_NUMBER + 1:
        levels = np.linspace(0, 1, RAMPS_A_NUMBER + 1)
        # Also those of its distinct values, or one that most records share would take every edge.
        tails = np.quantile(edges, levels[::2], method="nearest")
        edges = np.union1d(np.quantile(known, levels, method="nearest"), tails)
    edges = edges[np.append(True, np.diff(edges) > 1e-6)]
    return (edges.tolist() if len(edges) > 1 else [float(edges[0]), float(edges[0]) + 1]), 1.0
