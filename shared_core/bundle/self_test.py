"""The optional `self_test.json`: synthetic records, with the original model's scores for them."""

from pathlib import Path
from typing import Any

import msgspec

from shared_core.bundle.features import AboveZero, Finite
from shared_core.bundle.folder import Folder

FILE = "self_test.json"
FORMAT = 1


class KnownAnswers(msgspec.Struct, frozen=True, omit_defaults=True):
    """The contents of `self_test.json`."""

    format: int
    features: list[str]
    """The model's inputs, by the names that they had when it was packed."""
    records: list[list[Any]]
    """For each record, one value for each of `features`."""
    scores: list[list[Finite]]
    """The original model's scores for each record."""
    tolerance: list[AboveZero]
    """For each score, the largest allowed difference from the original model's."""
    threshold: float | None = None
    """The original model's threshold. If the manifest has another, the user has changed it."""

    def __post_init__(self) -> None:
        if (
            len(self.records) != len(self.scores)
            or any(len(record) != len(self.features) for record in self.records)
            or any(len(scores) != len(self.tolerance) for scores in self.scores)
        ):
            raise ValueError("the lengths of its features, records, scores and tolerance disagree")

    def write(self, folder: Path) -> None:
        """Write the file into a bundle's folder."""
        (folder / FILE).write_bytes(msgspec.json.encode(self))


def read_known_answers(folder: Folder) -> KnownAnswers | None:
    """Read the bundle's `self_test.json`, or return None if it has none."""
    return folder.read_optional_json(FILE, KnownAnswers, FORMAT)
