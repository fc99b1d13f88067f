"""The class that Triton's Python backend runs. Triton batches; this joins what it hands over."""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from shared_core.api.decision import Decisions
from shared_core.api.errors import BundleError, InvalidInput, LayaError, Unavailable, overloaded
from shared_core.api.options import RequestOptions
from shared_core.api.settings import Settings
from shared_core.pipeline.request import Request
from shared_core.protocol import tensors
from shared_core.serving.dispatch import answer_all
from shared_core.serving.service import Service
from triton_backend.metrics import TritonSink

BUNDLE = "bundle"
"""The folder, inside each version's, that holds the bundle."""

SLOW_SECONDS = 0.05
"""After a batch this long, some callers may have gone. Asking costs more than a quick decision."""

_CODES = {"INVALID_ARGUMENT": "INVALID_ARG", "NOT_FOUND": "NOT_FOUND"}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # It exists only inside Triton, and this package must import elsewhere too.
        self._triton: Any = importlib.import_module("triton_python_backend_utils")
        self._check_stub()
        # The stub ignores PYTHONPATH, where a Python model may be. Its own packages stay first.
        sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        config = json.loads(args["model_config"])
        folder = Path(args["model_repository"], args["model_version"], BUNDLE)
        self._service = Service.load([folder], _settings(config, args))
        self._sink = TritonSink(self._triton, self._service.settings)
        self._service.publish(self._sink)
        self._was_slow = False
        # Triton warms a model up with zeros, which are no record, and fails the load on an error.
        self._warm_ups = sum(max(1, w.get("count", 1)) for w in config.get("model_warmup", ()))

    def finalize(self) -> None:
        self._service.close()
        self._sink.close()

    def is_ready(self) -> bool:
        return hasattr(self, "_service")

    def execute(self, requests: list[Any]) -> list[Any]:
        warming_up, self._warm_ups = self._warm_ups > 0, self._warm_ups - 1
        admitted: list[Request | LayaError] = []
        rows, limit = 0, self._service.settings.max_queue_rows
        for request in requests:
            job = self._admit(request, warming_up)
            rows += job.rows if isinstance(job, Request) else 0
            if rows <= limit or not admitted:
                admitted.append(job)
            else:  # at once, not when the others have been decided
                if isinstance(job, Request):
                    job.count(overloaded(limit))
                final = self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
                request.get_response_sender().send(self._respond(request, overloaded(limit)), final)
        start = time.monotonic()
        answers = iter(answer_all([job for job in admitted if isinstance(job, Request)]))
        self._was_slow = time.monotonic() - start > SLOW_SECONDS
        return [
            self._respond(request, next(answers) if isinstance(job, Request) else job)
            for request, job in zip(requests, admitted, strict=False)
        ] + [None] * (len(requests) - len(admitted))

    def _admit(self, request: Any, warming_up: bool) -> Request | LayaError:
        if self._was_slow and request.is_cancelled():
            return Unavailable("the caller has gone")
        try:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        except Exception:  # left uncaught, it would fail the batch and show the server's paths
            return InvalidInput("an input's bytes do not hold what its shape says")
        if "records" in inputs:
            inputs["records"] = inputs["records"].ravel().tolist()
        parameters = json.loads(text) if len(text := request.parameters()) > 2 else {}
        options = RequestOptions.read(lambda name: parameters.get(name) in (True, "true"))
        try:
            self._service.check_size(sum(map(_size, inputs.values())))
            job = tensors.admit(self._service, None, inputs, options)
        except LayaError as error:
            return error
        if warming_up:  # an explanation fails no request, and is neither counted nor traced
            job.options = options._replace(explain=True)
        return job

    def _respond(self, request: Any, answer: Decisions | LayaError) -> Any:
        triton = self._triton
        if isinstance(answer, LayaError):
            code = getattr(triton.TritonError, _CODES.get(answer.grpc_code, "UNAVAILABLE"))
            return triton.InferenceResponse(error=triton.TritonError(str(answer)[:800], code))
        outputs = []
        for name in request.requested_output_names():
            data = tensors.output(name, answer)
            array = np.array(data, object)[:, None] if isinstance(data, list) else data.copy()
            outputs.append(triton.Tensor(name, array))
        return triton.InferenceResponse(outputs)

    def _check_stub(self) -> None:
        sent = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
        tensor = self._triton.Tensor("check", sent)
        if not np.array_equal(self._triton.Tensor.from_dlpack("check", tensor).as_numpy(), sent):
            raise BundleError(
                f"this Triton's Python stub corrupts tensors with NumPy {np.__version__}; "
                "install numpy<2 in its environment, or use a newer Triton"
            )


def _size(data: Any) -> int:
    return sum(map(len, data)) if isinstance(data, list) else int(data.nbytes)


def _settings(config: dict[str, Any], args: dict[str, str]) -> Settings:
    """`parameters` in config.pbtxt come first, then the environment, then Triton's own facts."""
    given: dict[str, Any] = {
        name.removeprefix("laya."): parameter["string_value"]
        for name, parameter in config.get("parameters", {}).items()
        if name.startswith("laya.")
    }
    given.setdefault("replicas", sum(group["count"] for group in config["instance_group"]))
    if args["model_instance_kind"] != "MODEL":
        on_gpu = args["model_instance_kind"] == "GPU"
        given["device"] = args["model_instance_device_id"] if on_gpu else -1
    settings = Settings.resolve(**given)
    if settings.route_by:
        raise BundleError("route_by does not work on Triton; name the model in each request")
    return settings
