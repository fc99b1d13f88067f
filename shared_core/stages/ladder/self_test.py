"""The load-time check that a rung gives the scores that the original model gave when packed."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import Folder
from shared_core.bundle.self_test import FILE, KnownAnswers, read_known_answers
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import RungDownError, Scorer
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.parser import Parser

log = logging.getLogger("laya_plugins")

MIN_EXAMPLES = 8

_REMEDY = f"pack the model again or, if it was changed on purpose, delete {FILE}"


class SelfTestError(RungDownError):
    """A rung failed the self-test: it does not reproduce the original model's scores."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "check")


class SelfTest:
    """A bundle's synthetic test records, parsed. If it has none, every rung passes.

    Users may edit the manifest after packing. A record is skipped if such an edit changed the
    model's input for it, through a new bound, default or clip, or a renamed category value.
    """

    def __init__(self, folder: Folder, parser: Parser, fields: Sequence[Field]) -> None:
        self.answers = answers = read_known_answers(folder)
        self.rows = np.empty(0, np.int64)
        if answers is None:
            return
        inputs = _match_fields(answers, fields)
        random = np.random.default_rng(0)
        rule_only_values = {
            f.name: f.example(random) for f in parser.fields.values() if not f.in_model
        }
        names = [field.name for field in inputs]
        records = [rule_only_values | dict(zip(names, row, strict=True)) for row in answers.records]
        self.batch = batch = parser.with_windows(records)
        unchanged = [
            row
            for row in range(len(batch))
            if row not in batch.problems and _is_input_unchanged(answers, batch, row, inputs)
        ]
        self.rows = np.array(unchanged, np.int64)
        if not unchanged:
            log.warning(
                "%s: the model is not tested at load, since the manifest's bounds, defaults or "
                "values rule out every record in %s; pack it again, with a sample that fits them",
                folder.root.name,
                FILE,
            )

    def examples(self, max_rows: int) -> Batch | None:
        """Return up to `max_rows` known-good records for warm-up, or None if there are too few."""
        return self.batch.copy(self.rows[:max_rows]) if len(self.rows) >= MIN_EXAMPLES else None

    def check(self, score: Scorer) -> None:
        """Raise `SelfTestError` unless `score` gives the original model's scores."""
        if self.answers is None or not len(self.rows):
            return
        expected = np.array(self.answers.scores)[self.rows]
        try:
            scores = score(self.batch, self.rows)
        except Exception as error:
            raise SelfTestError(f"it fails on the records in {FILE} ({error}); {_REMEDY}") from None
        if scores.shape != expected.shape:
            raise SelfTestError(f"it gives more or fewer scores than {FILE} has; {_REMEDY}")
        differences = np.nan_to_num(np.abs(scores - expected), nan=np.inf)
        if wrong_rows := int((differences > self.answers.tolerance).any(axis=1).sum()):
            raise SelfTestError(
                f"its scores differ from the packed model's by up to {differences.max():.2g}, "
                f"on {wrong_rows} of the {len(differences)} records in {FILE}; {_REMEDY}"
            )


def _match_fields(answers: KnownAnswers, fields: Sequence[Field]) -> list[Field]:
    """Return the field for each stored column.

    Fields are matched by name, so that reordered features fail the test. Renamed fields are matched
    by position.
    """
    inputs = [field for field in fields if field.in_model]
    if len(inputs) != len(answers.features):
        raise BundleError(
            f"the model was packed with {len(answers.features)} features, and now reads "
            f"{len(inputs)}; set `model = false` on features that only rules read, or {_REMEDY}"
        )
    by_name = {field.name: field for field in inputs}
    renamed = (field for field in inputs if field.name not in answers.features)
    return [by_name.get(name) or next(renamed) for name in answers.features]


def _is_input_unchanged(
    answers: KnownAnswers, batch: Batch, row: int, inputs: Sequence[Field]
) -> bool:
    """Return whether the model still gets the same input for this record as when it was packed."""
    for field, value in zip(inputs, answers.records[row], strict=True):
        number = batch.values[row, field.slot]
        clip: Any = getattr(field.feature, "clip", None)
        if (
            (value is None and not np.isnan(number))
            or (clip and (number < clip[0] or number > clip[1]))
            or (field.listed and number < 0)
        ):
            return False
    return True
