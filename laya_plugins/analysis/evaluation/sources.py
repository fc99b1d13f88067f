"""The records to evaluate, from a file or a trace, decided and joined to their labels."""

import dataclasses
import datetime
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_plugins.analysis.audit import records as traced
from laya_plugins.analysis.evaluation.labels import class_index, label_type
from laya_plugins.errors import UsageError
from laya_plugins.io import chunks
from laya_plugins.io.options import ReadOptions
from laya_plugins.io.outcomes import Outcomes, value_in
from laya_plugins.io.reader import read_rows
from shared_core.api.errors import suggest
from shared_core.api.settings import Settings
from shared_core.toolkit.batches import Batch, Floats
from shared_core.toolkit.pipelines import Pipeline, run_stages
from shared_core.toolkit.records import scalars
from shared_core.toolkit.rules import unpack
from shared_core.toolkit.traces import Entry

MAX_LISTED = 20

Label = tuple[Any, str]
"""A record's true answer as it was written, and where it was written."""


class _Part(NamedTuple):
    """Some records as they were read. `problems` are those of the rows that cannot be used."""

    pipelines: Sequence[Pipeline]
    records: list[list[Any]]
    """The records for each pipeline."""
    places: list[str]
    problems: dict[int, str]
    labels: list[Label | None]
    times: Floats | None = None


@dataclass
class Decided:
    """Valid records and their decisions. Every array has a row for each record."""

    batch: Batch
    """Its scores include those of the records whose action a rule forced."""
    actions: NDArray[np.intp]
    """Indices into the bundle's actions, where -1 means that there is none."""
    matched: NDArray[np.bool_]
    """A column for each written rule, and then for each gate."""
    old_actions: NDArray[np.intp] | None
    """The same as `actions`, for the bundle to compare with."""
    labels: list[Label | None]
    truth: NDArray[np.intp]
    """For a model of classes, the true class. It is otherwise 0, and is -1 without a label."""
    times: Floats
    """In seconds since 1970, or NaN."""


@dataclass
class Source:
    """Reads and decides the data a part at a time, and counts what it leaves out."""

    pipelines: Sequence[Pipeline]
    """The bundle, and then any bundle to compare it with."""
    path: Path
    options: ReadOptions
    label: str
    outcomes: Outcomes | None
    default_label: str | None
    also_read: Collection[str]
    """The features that the costs read."""
    skipped: int = 0
    reasons: list[str] = dataclasses.field(default_factory=list)
    """Why the first few records were skipped."""
    notes: list[str] = dataclasses.field(default_factory=list)

    def __iter__(self) -> Iterator[Decided]:
        parts = self._read_trace() if traced.is_trace(self.path) else self._read_file()
        yield from filter(None, map(self._decide, parts))
        self.notes += self.outcomes.close() if self.outcomes else ()

    def _read_file(self) -> Iterator[_Part]:
        pipelines, outcomes = self.pipelines, self.outcomes
        model = pipelines[0].manifest.model
        column = {outcomes.id_column: "id"} if outcomes else {self.label: label_type(model)}
        fields = [field for pipeline in reversed(pipelines) for field in pipeline.fields]
        windows = self._window_columns()
        policies = [pipeline.policy for pipeline in pipelines]
        all_rows = read_rows(
            self.path, chunks.with_schema(fields, self.options, column | windows, policies)
        )
        timed = next((p for p in pipelines if p.windows and p.windows.times), pipelines[0])
        for rows in chunks.chunks(all_rows if windows else chunks.in_time_order(timed, all_rows)):
            records, places = chunks.records_of(rows), [f"line {row.line}" for row in rows]
            cells = [value_in(record, *column) for record in records]
            if model.kind == "labels" and not outcomes:  # an empty cell means no labels
                cells = [[] if cell == "" else cell for cell in cells]
            labels: list[Label | None] = [
                None if scalars.is_missing(cell) else (cell, place)
                for cell, place in zip(cells, places, strict=True)
            ]
            problems = {index: row.problem for index, row in enumerate(rows) if row.problem}
            labels = outcomes.look_up(cells) if outcomes else labels
            deciders = (
                [_with_columns(p, records, problems) for p in pipelines] if windows else pipelines
            )
            yield _Part(deciders, [records] * len(pipelines), places, problems, labels)

    def _window_columns(self) -> dict[str, str]:
        """Return the windows' names and type, if `backfill` has added them all to the file."""
        names = {span.name: "number" for p in self.pipelines for span in p.policy.spans}
        if not names:
            return {}
        rows = read_rows(self.path, self.options) if self.path.is_file() else ()
        first = next((row.record for row in rows if isinstance(row.record, dict)), {})
        if names.keys() <= first.keys():
            self.notes.append("the windows' values are read from the file's columns of those names")
            return names
        self.notes.append(
            "the windows are counted from the file's first record, so the early ones are too low; "
            "to avoid that, run `backfill` on the whole history, and split it afterwards"
        )
        return {}

    def _read_trace(self) -> Iterator[_Part]:
        if not (outcomes := self.outcomes):
            raise UsageError("a trace has no labels; give them with --outcomes and --id")
        reader = traced.TraceReader(self.path, Settings.resolve())
        names, seen = {pipeline.manifest.name for pipeline in self.pipelines}, set()

        def is_wanted(entry: Entry) -> bool:
            seen.add(entry.model)
            return entry.model in names and not entry.shadow_of

        wanted = ((place, entry) for place, entry in reader.entries() if is_wanted(entry))
        while part := list(itertools.islice(wanted, chunks.CHUNK_ROWS)):
            entries = [reader.decrypted(entry) for _, entry in part]
            yield _Part(
                [traced.as_recorded(pipeline, entries) for pipeline in self.pipelines],
                [[traced.record_of(p, entry) for entry in entries] for p in self.pipelines],
                [str(place) for place, _ in part],
                {row: text for row, text in enumerate(map(self._problem_of, entries)) if text},
                outcomes.look_up(list(map(outcomes.id_of, entries))),
                np.array([datetime.datetime.fromisoformat(e.time).timestamp() for e in entries]),
            )
        if seen and not seen & names:
            name = self.pipelines[0].manifest.name
            raise UsageError(f"the trace has no decision by {name!r}; {suggest(name, seen)}")
        self.notes += reader.problems

    def _problem_of(self, entry: Entry) -> str | None:
        if entry.error and entry.error.startswith("[InvalidInput]"):
            return "the record was invalid"
        for pipeline in self.pipelines:
            if name := traced.lacking_value(pipeline, entry, self.also_read):
                return f"the trace has no readable value for {name}"
        return None

    def _decide(self, part: _Part) -> Decided | None:
        batches, problems = [], part.problems
        for pipeline, records in zip(part.pipelines, part.records, strict=True):
            batches.append(batch := pipeline.parser.records(records))
            run_stages(pipeline, batch)
            problems = {row: problem.text for row, problem in batch.problems.items()} | problems
        default = None if self.default_label is None else (self.default_label, "--default-label")
        labels = [label or default for label in part.labels]
        if not self.outcomes:
            unlabelled = {row: "it has no label" for row, label in enumerate(labels) if not label}
            problems = unlabelled | problems
        self.skipped += len(problems)
        listed = sorted(problems)[: MAX_LISTED - len(self.reasons)]
        self.reasons += [f"{part.places[row]}: {problems[row]}" for row in listed]
        if not len(valid := np.setdiff1d(np.arange(len(labels)), list(problems))):
            return None

        pipeline, batch, labels = (
            part.pipelines[0],
            batches[0],
            [labels[row] for row in valid.tolist()],
        )
        actions = [decided.outcome["action"][valid].astype(np.intp) for decided in batches]
        pipeline.score_without_rules(batch, valid[np.isnan(batch.scores[valid, 0])])
        policy, model = pipeline.policy, pipeline.manifest.model
        rules = unpack(batch.matched[valid])[:, : len(policy.written_rules)]
        gates = unpack(batch.gates[valid])[:, : len(policy.written_gates)]
        truth = [
            -1
            if not label
            else class_index(label[0], label[1], model)
            if model.kind == "classes"
            else 0
            for label in labels
        ]
        times = np.full(len(batch), np.nan) if part.times is None else part.times
        if clock := _time_field(pipeline):
            times = np.where(np.isnan(in_record := batch.values[:, clock.slot]), times, in_record)
        return Decided(
            batch.copy(valid),
            actions[0],
            np.hstack([rules, gates]),
            actions[1] if len(actions) > 1 else None,
            labels,
            np.array(truth, np.intp),
            times[valid],
        )


def _with_columns(pipeline: Pipeline, records: Sequence[Any], problems: dict[int, str]) -> Pipeline:
    """Return a pipeline whose windows are the records' own values. A bad one joins `problems`."""
    counts = np.full((len(records), len(spans := pipeline.policy.spans)), np.nan)
    for row, record in enumerate(records):
        for column, span in enumerate(spans):
            try:
                if not scalars.is_missing(value := value_in(record, span.name)):
                    counts[row, column] = scalars.to_number(value)
            except (TypeError, ValueError):
                problems.setdefault(row, f"the window {span.name} is not a number")
    return pipeline.with_counts(counts)


def _time_field(pipeline: Pipeline) -> Any:
    """Return the feature that says when a record happened: the windows' time, or the only time."""
    if pipeline.windows and pipeline.windows.times:
        return pipeline.windows.times[0]
    times = [field for field in pipeline.fields if field.type == "time"]
    return times[0] if len(times) == 1 else None
