"""The bundles that one server holds, and the checks that a request passes before it is queued."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np

from shared_core.api.errors import (
    BundleError,
    InvalidInput,
    LayaError,
    UnknownModel,
    at_row,
    show,
    suggest,
    too_large,
)
from shared_core.api.options import RequestOptions
from shared_core.api.settings import Settings
from shared_core.bundle.folder import BundlePath, Folder
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.monitor.publisher import Publisher, Sink
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request, RequestPart, Tensors
from shared_core.runtime.runtime import Runtime
from shared_core.serving import spans
from shared_core.serving.limits import RequestLimits
from shared_core.serving.restart import RestartWatch
from shared_core.stages.parse import documents, forms

log = logging.getLogger("laya_plugins")

MAX_EXPLAINED_RECORDS = 4
MAX_RECORDS_WITH_ESTIMATES = 64


class Service(RequestLimits):
    """The runtimes of one server, by bundle name. It validates and routes their requests."""

    def __init__(self, runtimes: Sequence[Runtime]) -> None:
        super().__init__(runtimes[0]._settings)
        self._runtimes = {runtime.name: runtime for runtime in runtimes}
        if len(self._runtimes) < len(runtimes):
            names = [runtime.name for runtime in runtimes]
            raise BundleError(f"two bundles share a name ({', '.join(names)}); rename one")
        self.reads_headers = self.needs_key or bool(spans.provider())
        """Whether a gRPC call's metadata matters. Reading it is slow."""
        self.is_draining = False
        self._publisher: Publisher | None = None
        self._restart: RestartWatch | None = None
        for name in self._runtimes:
            if (gpu := self.pipeline(name).ladder.gpu) and gpu.min_rows > self.settings.max_records:
                log.warning(
                    "%s: the GPU is unused, as it is faster only from %d records a batch, which is "
                    "above max_records; raise that setting, or serve this model without a GPU",
                    name,
                    gpu.min_rows,
                )

    @classmethod
    def load(cls, bundles: Sequence[BundlePath], settings: Settings) -> Self:
        """Load each bundle with the same settings. Raises `BundleError` if any cannot be loaded."""
        if not bundles:
            raise BundleError("no bundle to serve; name the folder of at least one")
        with contextlib.ExitStack() as loaded:
            service = cls([loaded.enter_context(Runtime(bundle, settings)) for bundle in bundles])
            loaded.pop_all()
        return service

    def expect_peers(self) -> None:
        """Tell each runtime that other replicas exist, even if the `replicas` setting is 1."""
        for runtime in self._runtimes.values():
            runtime._registry.expect_peers()

    def call_when_gpu_is_lost(self, ask_for_restart: Callable[[], object]) -> None:
        """If `restart_on_gpu_error` is set, call this function after a fatal CUDA error."""
        if self.settings.restart_on_gpu_error:
            self._restart = RestartWatch(self._runtimes.values(), ask_for_restart)

    @property
    def needs_restart(self) -> bool:
        """Whether the function given to `call_when_gpu_is_lost` has been called."""
        return self._restart is not None and self._restart.is_needed

    @property
    def is_ready(self) -> bool:
        """Whether to send it calls. A service exists only once its bundles are warmed up."""
        return not (self.is_draining or self.needs_restart)

    def publish(self, sink: Sink) -> None:
        """Start copying the metrics to a platform's sink, unless metrics are turned off."""
        if self.settings.metrics:
            readers = {name: runtime._registry.readings for name, runtime in self._runtimes.items()}
            self._publisher = Publisher(readers, sink)

    def close(self) -> None:
        self.is_draining = True
        spans.flush()
        if self._restart:
            self._restart.stop()
        if self._publisher:
            self._publisher.close()
        for runtime in self._runtimes.values():
            runtime.close()

    @property
    def names(self) -> list[str]:
        return list(self._runtimes)

    def runtime(self, model: str | None) -> Runtime:
        """Return the runtime of the named bundle. The name is optional if there is only one."""
        return (
            self._runtimes.get(model or "") or self._runtimes[choose_model(model, self._runtimes)]
        )

    def pipeline(self, model: str | None) -> Pipeline:
        """Return the pipeline that currently serves the named bundle."""
        return self.runtime(model)._current()

    def runtime_for(self, bundle: BundlePath) -> Runtime:
        """Return the runtime that serves a bundle with the same name as the one at this path."""
        if (name := read_manifest(Folder(bundle)).name) not in self._runtimes:
            served = ", ".join(self._runtimes)
            raise BundleError(f"{bundle} is named {name!r}, which is not served here ({served})")
        return self._runtimes[name]

    def admit(
        self,
        model: str | None,
        records: forms.RecordsOrArray | None,
        vectors: Tensors,
        options: RequestOptions,
    ) -> Request:
        """Check a request as a whole and route it. Its records are validated later, in their batch.

        Args:
            model: The bundle's name. It is ignored for records that the `route_by` setting routes.
            records: Records, a 2-D array of features, or None if the request has only vectors.
            vectors: Vector features that were sent as separate tensors, by feature name.
            options: The request's options.

        Raises:
            InvalidInput: The request is malformed, exceeds a limit or asks for an explanation that
                is not allowed.
            UnknownModel: No bundle has that name.
        """
        request = self._build_request(model, records, vectors, options)
        if (options.explain or options.reasons) and not self.settings.allow_explain:
            raise InvalidInput(
                f"{'explanations' if options.explain else 'reasons'} are off on this server; "
                "turn on its allow_explain setting"
            )
        if options.reasons and not options.explain:
            _check_reasons(request)
        if options.explain and request.rows > MAX_EXPLAINED_RECORDS:
            raise too_large(
                f"at most {MAX_EXPLAINED_RECORDS} records are explained per request; split it"
            )
        return request

    def admit_to_each(self, models: Sequence[str], records: Sequence[Any]) -> Request:
        """Build a request that sends the records to each bundle, with the rows in that order."""
        count, parts = len(records), []
        for index, runtime in enumerate(map(self.runtime, models)):
            rows = range(index * count, (index + 1) * count)
            parts += runtime._split(RequestPart(runtime._current(), rows, records, {}))
        return Request(len(models) * count, RequestOptions(), parts, {})

    def _build_request(
        self,
        model: str | None,
        records: forms.RecordsOrArray | None,
        vectors: Tensors,
        options: RequestOptions,
    ) -> Request:
        if records is None:
            records = [{}] * len(next(iter(vectors.values()), ()))
        elif self.settings.route_by and isinstance(records, list):
            return self._route(self.settings.route_by, records, vectors, options)
        runtime = self.runtime(model)
        pipeline = runtime._current()
        if isinstance(records, np.ndarray):
            pipeline.parser.check_array(records.shape)
        self.check_rows(rows := len(records))
        _check_vectors(pipeline, vectors, rows)
        return Request(
            rows, options, runtime._split(RequestPart(pipeline, range(rows), records, vectors)), {}
        )

    def _route(
        self, field: str, records: list[Any], vectors: Tensors, options: RequestOptions
    ) -> Request:
        """Split records among the bundles by the model name in each record's `field`."""
        self.check_rows(len(records))
        request = Request(len(records), options, [], {})
        rows_by_runtime = defaultdict(list)
        for row, record in enumerate(records):
            try:
                rows_by_runtime[self.runtime(self._model_named_in(field, record))].append(row)
            except LayaError as error:
                at_row(error, row)
                if not options.partial:
                    raise
                request.unrouted[row] = error
        for runtime, rows in rows_by_runtime.items():
            _check_vectors(pipeline := runtime._current(), vectors, len(records))
            all_rows = RequestPart(pipeline, range(len(records)), records, vectors)
            request.parts += runtime._split(all_rows.take(rows, pipeline))
        return request

    def _model_named_in(self, field: str, record: Any) -> str:
        if isinstance(record, bytes):
            record = documents.load(record, self.settings.max_json_depth)
        name = next(
            (value for value in documents.find_values(record, field) if value is not None), None
        )
        if not isinstance(name, str) or not name:
            actual = "missing" if name is None else show(name)
            raise InvalidInput(f"field {field!r} is {actual}; expected the name of a model")
        return name


def choose_model(model: str | None, names: Collection[str]) -> str:
    """Return the served name that a caller means. It may name none if there is only one."""
    if model and model not in names:
        raise UnknownModel(f"no model {show(model)}; {suggest(model, names)}")
    if not model and len(names) > 1:
        raise InvalidInput(f"name a model; {suggest('', names)}")
    return model or next(iter(names))


def _check_reasons(request: Request) -> None:
    try:
        are_estimates = [part.pipeline.reasoner.are_estimates for part in request.parts]
    except BundleError as error:
        raise InvalidInput(error.message) from None
    if any(are_estimates) and request.rows > MAX_RECORDS_WITH_ESTIMATES:
        raise too_large(
            f"this model's reasons are estimated, for at most {MAX_RECORDS_WITH_ESTIMATES} records "
            "a request; split it"
        )


def _check_vectors(pipeline: Pipeline, vectors: Tensors, rows: int) -> None:
    for name, vector in vectors.items():
        field = pipeline.parser.fields.get(name)
        if field and field.type == "text":
            raise InvalidInput(f"input {name!r} holds numbers; send its texts as BYTES")
        if field is None or field.type != "vector":
            known = [f.name for f in pipeline.parser.fields.values() if f.type == "vector"]
            hint = suggest(name, ["records", "features", *known])
            raise InvalidInput(f"unknown input {show(name)}; {hint}")
        if vector.shape != (rows, field.width):
            raise InvalidInput(
                f"input {name!r} has shape {list(vector.shape)}; expected [{rows}, {field.width}]"
            )
