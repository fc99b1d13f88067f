"""The rungs of the fallback ladder: their order, and the codes under which they are stored."""

from typing import Final

CUDA: Final = "cuda"

RUNG_CODES = {
    CUDA: 0,
    "compiled": 1,
    "cpu": 2,
    "reference": 3,
}
"""The rungs that run a model, from the top of the ladder. Cache snapshots and Redis store the
codes, so a new rung takes an unused code, wherever it stands in the order."""

NO_RUNG: Final = -1
"""The code of a row that no model has scored."""

RUNGS = (*RUNG_CODES, "rules")
"""The whole ladder, from the top. The last rung answers from `fallback_actions`, with no model."""

RUNG_NAMES = {code: name for name, code in RUNG_CODES.items()} | {NO_RUNG: "rules"}
