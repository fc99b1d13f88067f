"""`Runtime`: a bundle, deciding in this process."""

import threading
from collections.abc import Mapping
from typing import Any, Literal, Self

from shared_core.arbiter.report import Report, next_batch_id
from shared_core.batch import Batch
from shared_core.bundle.folder import BundlePath
from shared_core.decision import Decision, Decisions, keeps_errors
from shared_core.errors import Unavailable
from shared_core.pipeline import Pipeline
from shared_core.settings import Settings


class Runtime:
    """Decides records with one bundle. Any number of threads may share it."""

    def __init__(self, _pipeline: Pipeline, _settings: Settings) -> None:
        """Private: use `Runtime.load`."""
        self._pipeline: Pipeline | None = _pipeline
        self._settings = _settings
        self._changing = threading.Lock()

    @classmethod
    def load(cls, bundle: BundlePath, **settings: Any) -> Self:
        """Validate, compile and warm up the bundle in a folder. Raises `BundleError`."""
        resolved = Settings.resolve(**settings)
        return cls(Pipeline(bundle, resolved), resolved)

    @property
    def name(self) -> str:
        return self._current().manifest.name

    @property
    def version(self) -> str:
        return self._current().manifest.version

    @property
    def digest(self) -> str:
        """Of the whole bundle, as in each decision."""
        return self._current().digest

    @property
    def rungs(self) -> dict[str, str]:
        """The ladder from the top: for each rung, "up", or "down: " and the reason."""
        return dict(self._current().ladder.status)

    def decide(self, record: Mapping[str, Any] | Any) -> Decision:
        """Decide one record: a mapping, or a 1-D array where every feature is numeric."""
        pipeline = self._current()
        try:
            spare = pipeline.spares.pop()
        except IndexError:
            spare = Batch(1, pipeline.shape)
        batch = pipeline.parser.one(record, spare)
        pipeline.decide(batch)
        if batch.failures:
            raise pipeline.reporter.error(batch, 0, 0)
        decision = pipeline.reporter.decision(batch, 0, next_batch_id(), 0)
        pipeline.spares.append(spare)
        return decision

    def decide_many(self, records: Any, errors: Literal["raise", "keep"] = "raise") -> Decisions:
        """Decide mappings, a DataFrame or a 2-D array.

        Raises for the first record that is invalid or has no answer. With `errors="keep"` such a
        record gets `action=None` and an `error`, and the rest are decided.
        """
        keep = keeps_errors(errors)
        pipeline = self._current()
        batch = pipeline.parser.many(records)
        if batch.problems and not keep:
            row = min(batch.problems)
            raise batch.problems[row].at(row)
        pipeline.decide(batch)
        rows = len(batch)
        report = Report(pipeline.reporter, batch, next_batch_id(), slice(0, rows), range(rows))
        if not keep and (failure := report.first_failure()):
            raise failure[1]
        return report

    def stats(self) -> dict[str, Any]:
        """What has happened since this bundle was loaded, as plain data."""
        return {"cache": self._current().cache.stats()}

    def reload(self, bundle: BundlePath) -> None:
        """Change to another bundle, between batches. If it fails to load, this one goes on."""
        with self._changing:
            self._pipeline = Pipeline(bundle, self._settings, self._current().memory)

    def close(self) -> None:
        """Let go of the model and the cache."""
        with self._changing:
            self._pipeline = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _current(self) -> Pipeline:
        if (pipeline := self._pipeline) is None:
            raise Unavailable("this runtime is closed; load the bundle again")
        return pipeline
