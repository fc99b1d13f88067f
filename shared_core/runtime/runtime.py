"""`Runtime`: the public object that decides records with one bundle, in this process."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any, Literal, Self

import numpy as np

from shared_core.api.decision import Decision, Decisions, keeps_errors
from shared_core.api.errors import LayaError, closed
from shared_core.api.explanation import Explanation
from shared_core.api.options import RequestOptions, reason_count
from shared_core.api.settings import Settings
from shared_core.bundle.folder import BundlePath
from shared_core.explain.explainer import explain
from shared_core.pipeline.executor import execute, execute_many, execute_one
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request, RequestPart
from shared_core.runtime.lists.editor import Entries
from shared_core.runtime.metrics import to_plain_data
from shared_core.runtime.registry import BundleRegistry
from shared_core.runtime.rollouts.commands import Command
from shared_core.stages.parse import forms


class Runtime:
    """Decides records with one bundle. Threads may share it, and it keeps working after a fork.

    Example:
        with Runtime.load("payments") as runtime:
            action = runtime.decide({"amount": 120.0, "country": "DE"}).action
    """

    def __init__(self, _bundle: BundlePath, _settings: Settings) -> None:
        """Private: use `Runtime.load`."""
        self._settings = _settings
        self._registry = BundleRegistry(_bundle, _settings)

    @classmethod
    def load(cls, bundle: BundlePath, **settings: Any) -> Self:
        """Validate, compile and warm up a bundle.

        Args:
            bundle: The bundle's folder.
            **settings: Any of `docs/settings.md`. They override `LAYA_PLUGINS_*` variables.

        Returns:
            A runtime that is ready to decide.

        Raises:
            BundleError: The bundle or a setting is invalid, or no rung can run the model.
        """
        return cls(bundle, Settings.resolve(**settings))

    @property
    def name(self) -> str:
        """The name in the bundle's manifest."""
        return self._current().manifest.name

    @property
    def version(self) -> str:
        """The version of the bundle that is serving."""
        return self._current().manifest.version

    @property
    def digest(self) -> str:
        """The digest of the bundle that is serving, as in each `Decision`."""
        return self._current().bundle.digest

    @property
    def rungs(self) -> dict[str, str]:
        """The ladder from the top: for each rung, "up", or "down: " and the reason."""
        return dict(self._current().ladder.status)

    def decide(self, record: Mapping[str, Any] | Any, *, reasons: int = 0) -> Decision:
        """Decide one record.

        Args:
            record: A mapping from feature names to values. If every feature is numeric, a 1-D array
                in manifest order also works.
            reasons: Fill `Decision.reasons` with up to this many.

        Returns:
            The decision: the action, with its source, scores and matched rules.

        Raises:
            InvalidInput: The record does not fit the bundle's features.
            RuleConflict: The rules that match leave no action.
            Unavailable: No rung could answer, the trace cannot be written, or the runtime is
                closed.
            Overloaded: The trace's queue, or the queue for Redis, is full.
            BundleError: Reasons are asked for, and the bundle was packed without them.
        """
        registry = self._registry
        if registry.active_rollout or reasons:
            return self.decide_many(forms.single(record), reasons=reasons)[0]
        return execute_one(registry.current or self._current(), record)

    def decide_many(
        self, records: Any, errors: Literal["raise", "keep"] = "raise", *, reasons: int = 0
    ) -> Decisions:
        """Decide several records as one batch.

        Args:
            records: Mappings, a pandas or Polars DataFrame, an Arrow table or a 2-D array.
            errors: With "raise", the first record that is invalid or has no answer fails the call.
                With "keep", that record gets `action=None` and an `error`; the rest are decided.
            reasons: Fill each decision's `reasons` with up to this many.

        Returns:
            One decision for each record, in order.

        Raises:
            LayaError: Any error that `decide` raises. The message names the row at fault.
            ValueError: `errors` is neither "raise" nor "keep".
        """
        registry, is_partial = self._registry, errors != "raise" and keeps_errors(errors)
        if not (registry.active_rollout or reasons):
            return execute_many(registry.current or self._current(), records, is_partial)
        request = self._admit(records, RequestOptions(is_partial, reasons=reason_count(reasons)))
        for part in request.parts if reasons else ():
            part.pipeline.reasoner.load()  # fail before any record is counted
        execute((request,))
        answer = request.answer()
        request.count(request.error, request.admitted_at)
        if isinstance(answer, LayaError):
            raise answer
        return answer

    def explain(self, record: Mapping[str, Any] | Any) -> Explanation:
        """Say why the model and the rules give a record its action, and what would change it.

        The record is not cached, counted or traced.

        Args:
            record: As for `decide`.

        Returns:
            The decision with its reasons. If the record has no answer, its `error` is set.

        Raises:
            Unavailable: The runtime is closed.
        """
        pipeline = self._current()
        return explain(pipeline, pipeline.parser.many(forms.single(record)))

    def stats(self) -> dict[str, Any]:
        """Report the runtime's state. This only reads counters, and never runs the model.

        Returns:
            Plain data with the keys "cache", "ladder", "reloads", "refused_reloads", "rollout" and
            "metrics".

        Raises:
            Unavailable: The runtime is closed.
        """
        pipeline = self._current()
        stages = {"cache": pipeline.cache.stats(), "ladder": pipeline.ladder.stats()}
        metrics = to_plain_data(self._registry.readings(), self._settings)
        return stages | self._registry.stats() | {"metrics": metrics}

    def reload(self, bundle: BundlePath) -> None:
        """Switch to another bundle between two batches.

        Args:
            bundle: The new bundle's folder.

        Raises:
            BundleError: The new bundle cannot be loaded. The old one keeps serving.
            Unavailable: The runtime is closed.
        """
        self._current()
        self._registry.reload(bundle)

    def roll_out(self, candidate: BundlePath | None) -> None:
        """Try a bundle beside this one, as a shadow or a canary, as the setting `rollout` says.

        Args:
            candidate: The candidate's folder, or None to end the trial.

        Raises:
            BundleError: The candidate cannot be loaded, or has another name or other classes.
            Unavailable: The runtime is closed.
        """
        self._current()
        self._registry.roll_out(candidate)

    def control_rollout(self, command: Command, reason: str = "") -> None:
        """Pause, resume, promote or roll back the rollout. With `redis_url`, every replica follows.

        Args:
            command: "pause", "resume", "promote" or "rollback". The last also undoes a promotion.
            reason: Why it is promoted or rolled back, for the log and `stats`.

        Raises:
            InvalidInput: There is no rollout, or the command does not fit its state.
            Unavailable: Redis is away, or the runtime is closed.
        """
        self._current()
        self._registry.control_rollout(command, reason)

    def add_to_list(
        self, name: str, entries: Entries, *, expires_in: float | None = None, reason: str = ""
    ) -> None:
        """Add entries to a live list. They apply here at once, and on other replicas in a second.

        Args:
            name: A list in the manifest's `live_lists`.
            entries: One entry or several, as in the list's file. Adding one again replaces it.
            expires_in: The seconds after which they leave the list. By default they stay.
            reason: Why they are added, for the trace.

        Raises:
            InvalidInput: There is no such live list, or its rules cannot read an entry.
            Unavailable: Redis is away, or the runtime is closed.
        """
        self._registry.list_editor(self._current(), name).add(entries, expires_in, reason)

    def remove_from_list(self, name: str, entries: Entries, *, reason: str = "") -> None:
        """Remove entries that were added to a live list.

        Args:
            name: A list in the manifest's `live_lists`.
            entries: One entry or several, written as they were added.
            reason: Why they are removed, for the trace.

        Raises:
            InvalidInput: There is no such live list, or one of the entries is not live in it.
            Unavailable: Redis is away, or the runtime is closed.
        """
        self._registry.list_editor(self._current(), name).remove(entries, reason)

    def list_entries(self, name: str) -> list[dict[str, Any]]:
        """Report the entries that have been added to a live list, and are still in it.

        Args:
            name: A list in the manifest's `live_lists`.

        Returns:
            For each, plain data with the keys "entry", "added", "expires" and "reason".

        Raises:
            InvalidInput: There is no such live list.
            Unavailable: Redis has not been reached since the start, or the runtime is closed.
        """
        return self._registry.list_editor(self._current(), name).entries()

    def close(self) -> None:
        """Seal the trace, save the cache if `snapshot_dir` is set, and release the model."""
        self._registry.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _current(self) -> Pipeline:
        if (pipeline := self._registry.current) is None:
            raise closed()
        return pipeline

    def _split(self, part: RequestPart) -> list[RequestPart]:
        """Divide a request's rows between the serving version and a canary."""
        return rollout.split(part) if (rollout := self._registry.active_rollout) else [part]

    def _admit(self, records: Any, options: RequestOptions) -> Request:
        pipeline, rollout, start = self._current(), self._registry.active_rollout, perf_counter()
        counterpart = rollout and (
            rollout.baseline if pipeline is rollout.candidate else rollout.candidate
        )
        try:
            rows = forms.rows(
                records, pipeline.parser.columns, counterpart.parser.columns if counterpart else ()
            )
            if isinstance(rows, np.ndarray):
                pipeline.parser.check_array(rows.shape)
        except LayaError as error:
            pipeline.recorder.meter.count_refusal(error, perf_counter() - start)
            raise
        part = RequestPart(pipeline, range(len(rows)), rows, {})
        parts = rollout.split(part) if rollout else [part]
        return Request(len(rows), options, parts, {}, None, start)
