"""What a policy costs: in total, by action and by week, and beside another policy."""

import datetime
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_plugins.analysis.evaluation.sources import Decided
from shared_core.toolkit.batches import Floats, Matrix
from shared_core.toolkit.bundles import Manifest

Z = 1.96
"""Intervals are 95% normal intervals, for records that are independent."""

_WEEK_SECONDS, _FIRST_MONDAY = 7 * 86_400, datetime.date(1970, 1, 5)


class Totals:
    """Adds up one policy's actions and costs. `actions` are those of both policies."""

    def __init__(self, manifest: Manifest, actions: Sequence[str]) -> None:
        self._actions = [*actions, None]
        self.positions = np.array([*map(actions.index, manifest.all_actions), len(actions)])
        """Maps the bundle's action indices to positions in `actions`."""
        self._sums = np.zeros((len(self._actions), 3))
        self._weeks: dict[int, Floats] = defaultdict(lambda: np.zeros(3))

    def add(self, part: Decided, actions: NDArray[np.intp], costs: Matrix | None) -> None:
        chosen, is_known = self.positions[actions], part.truth >= 0
        paid = np.zeros(len(chosen)) if costs is None else costs[np.arange(len(chosen)), chosen]
        columns = np.column_stack([is_known, ~is_known, paid])
        np.add.at(self._sums, chosen, columns)
        weeks = (part.times - 4 * 86_400) // _WEEK_SECONDS
        for week in np.unique(weeks[~np.isnan(weeks)]).tolist():
            self._weeks[int(week)] += columns[weeks == week].sum(axis=0)

    def without_outcome(self) -> dict[str | None, int]:
        """Return how many records of each action have no outcome."""
        counts = zip(self._actions, self._sums[:, 1].tolist(), strict=True)
        return {action: int(count) for action, count in counts if count}

    def report(self) -> dict[str, Any]:
        def row(sums: Floats) -> dict[str, Any]:
            return {"records": int(sums[0]), "no_outcome": int(sums[1]), "cost": float(sums[2])}

        records, _, total = self._sums.sum(axis=0).tolist()
        return {
            "total": total,
            "per_record": total / records,
            "by_action": [
                {"action": action, **row(sums)}
                for action, sums in zip(self._actions, self._sums, strict=True)
                if action or sums.any()
            ],
            "by_week": [
                {"week": str(_FIRST_MONDAY + datetime.timedelta(weeks=week)), **row(sums)}
                for week, sums in sorted(self._weeks.items())
            ],
        }


class Comparison:
    """Measures two policies on the same records, so that their difference has a narrow interval."""

    def __init__(
        self, new: Totals, old: Totals, actions: Sequence[str], classes: Sequence[str]
    ) -> None:
        self._positions, self._actions = (new.positions, old.positions), actions
        self._class_actions = np.array(list(map(actions.index, classes)))
        self._count, self._changed = 0, 0
        self._moments: dict[str, Matrix] = defaultdict(lambda: np.zeros((2, 3)))
        """The sum and the sum of squares: of the new policy, the old one and their difference."""

    def add(self, part: Decided, costs: Matrix | None) -> None:
        assert part.old_actions is not None
        rows = np.flatnonzero(part.truth >= 0)
        pairs = zip(self._positions, (part.actions, part.old_actions), strict=True)
        chosen = np.column_stack([positions[actions[rows]] for positions, actions in pairs])
        self._count += len(rows)
        self._changed += int((chosen[:, 0] != chosen[:, 1]).sum())
        measures = {} if costs is None else {"cost": costs[rows[:, None], chosen]}
        measures["share correct"] = chosen == self._class_actions[part.truth[rows], None]
        measures |= {f"share {name}": chosen == n for n, name in enumerate(self._actions)}
        for name, both in measures.items():
            values = np.column_stack([both, both[:, 0].astype(float) - both[:, 1]])
            self._moments[name] += [values.sum(axis=0), (values**2).sum(axis=0)]

    def report(self) -> dict[str, Any]:
        rows, count = [], self._count
        for name, (sums, squares) in self._moments.items():
            variances = np.maximum(squares - sums**2 / count, 0) / max(count - 1, 1)
            scale = 1 if name == "cost" else 1 / count
            row: dict[str, Any] = {"measure": name}
            for key, total, variance in zip(("new", "old", "change"), sums, variances, strict=True):
                half = Z * math.sqrt(count * variance)
                row[key] = float(total * scale)
                row[f"{key}_interval"] = [float((total + d) * scale) for d in (-half, half)]
            rows.append(row)
        return {"changed": self._changed, "measures": rows}
