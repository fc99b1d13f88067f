"""`self_test.json`: made-up records with the original model's scores. A bundle may have none."""

from pathlib import Path
from typing import Any

import msgspec

from shared_core.bundle.features import AboveZero, Finite
from shared_core.bundle.folder import Folder

FILE = "self_test.json"
FORMAT = 1


class KnownAnswers(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    features: list[str]
    """The model's inputs, by the names that they had when it was packed."""
    records: list[list[Any]]
    """A value for each of `features`."""
    scores: list[list[Finite]]
    """The original's, for each record."""
    tolerance: list[AboveZero]
    """How far each score may be from that."""
    threshold: float | None = None
    """The original's own, which tells it from one that the user has set since."""

    def __post_init__(self) -> None:
        if (
            len(self.records) != len(self.scores)
            or any(len(record) != len(self.features) for record in self.records)
            or any(len(scores) != len(self.tolerance) for scores in self.scores)
        ):
            raise ValueError("its lists differ in length")

    def write(self, folder: Path) -> None:
        (folder / FILE).write_bytes(msgspec.json.encode(self))


def read_known_answers(folder: Folder) -> KnownAnswers | None:
    return folder.versioned(FILE, KnownAnswers, FORMAT)
