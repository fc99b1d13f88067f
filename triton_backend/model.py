"""The class that Triton's Python backend runs. It decides each of Triton's batches."""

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
from shared_core.api.options import Caller, RequestOptions
from shared_core.api.settings import Settings
from shared_core.pipeline.request import Request
from shared_core.protocol import open_inference, tensors
from shared_core.serving import instrumentation
from shared_core.serving.api_keys import bearer_token
from shared_core.serving.dispatch import answer_by_lane
from shared_core.serving.service import Service
from shared_core.system import gpus
from triton_backend.metrics import TritonSink

BUNDLE = "bundle"
"""The name of the bundle's folder inside each model version's folder."""

SLOW_BATCH_SECONDS = 0.05
"""Requests are checked for cancellation only after a batch that took longer than this, because
the check costs more than a fast decision."""

KEY_HEADERS = open_inference.API_KEY_HEADER, "Authorization"
"""The gRPC and the HTTP header that Triton must forward, if `checks_api_keys`."""

RESTART_FILE = "LAYA_TRITON_RESTART_FILE"
"""A variable that `serve` sets, to a file whose creation makes it restart Triton."""

_TRITON_ERROR_CODES = {"INVALID_ARGUMENT": "INVALID_ARG", "NOT_FOUND": "NOT_FOUND"}


class TritonPythonModel:
    """Serves the bundle in a model version's folder. Only Triton calls these methods."""

    def initialize(self, args: dict[str, str]) -> None:
        """Load the bundle.

        Args:
            args: Triton's description of this model instance, including its config and folder.

        Raises:
            BundleError: The bundle cannot be loaded, a setting is invalid or unsupported on Triton,
                or Triton's Python stub does not work with the installed NumPy.
        """
        # This module exists only inside Triton, and our package must be importable elsewhere too.
        self._triton: Any = importlib.import_module("triton_python_backend_utils")
        self._check_stub()
        # Triton's Python stub ignores PYTHONPATH, which a Python model may need. Append it, so that
        # the stub's own packages take precedence.
        sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        config = json.loads(args["model_config"])
        folder = Path(args["model_repository"], args["model_version"], BUNDLE)
        self._service = Service.load([folder], _settings(config, args))
        self._sink = TritonSink(self._triton, self._service.settings)
        self._service.publish(self._sink)
        self._service.call_when_gpu_is_lost(_ask_serve_for_restart)
        self._was_slow, self._checks_keys = False, checks_api_keys(self._service.settings)
        # Triton warms a model up with zeros, which are not a valid record, and it fails the load
        # on any error. So count the warm-up calls, to treat them differently.
        self._warm_ups_left = sum(
            max(1, warm_up.get("count", 1)) for warm_up in config.get("model_warmup", ())
        )

    def finalize(self) -> None:
        """Close the bundle and release its metrics."""
        self._service.close()
        self._sink.close()

    def is_ready(self) -> bool:
        """Return whether the bundle has been loaded, and the instance needs no restart."""
        return hasattr(self, "_service") and not self._service.needs_restart

    def execute(self, requests: list[Any]) -> list[Any]:
        """Decide a batch of requests.

        Args:
            requests: Triton's `InferenceRequest` objects.

        Returns:
            An `InferenceResponse` for each request, in order, with its outputs or its error.
            One that was answered early, being quick or beyond the queue's limits, gets None.
        """
        warming_up, self._warm_ups_left = self._warm_ups_left > 0, self._warm_ups_left - 1
        admitted: list[Request | LayaError] = []
        rows, size, settings = 0, 0, self._service.settings
        for request in requests:
            entry = self._admit(request, warming_up)
            if isinstance(entry, Request):
                rows, size = rows + entry.rows, size + entry.size
            has_room_for_rows = rows <= settings.max_queue_rows
            if (has_room_for_rows and size <= settings.max_queue_bytes) or not admitted:
                admitted.append(entry)
            elif has_room_for_rows:
                self._refuse(request, entry, overloaded(settings.max_queue_bytes, "bytes"))
            else:
                self._refuse(request, entry, overloaded(settings.max_queue_rows))
        start, responses = time.monotonic(), list[Any]([None] * len(requests))
        for is_last, answers in answer_by_lane(admitted):
            for index, answer in answers.items():
                if is_last or warming_up:
                    responses[index] = self._respond(requests[index], answer)
                else:
                    self._send_now(requests[index], answer)
        self._was_slow = time.monotonic() - start > SLOW_BATCH_SECONDS
        return responses

    def _refuse(self, request: Any, entry: Request | LayaError, error: LayaError) -> None:
        if isinstance(entry, Request):
            instrumentation.record(entry, error)
        self._send_now(request, error)

    def _send_now(self, request: Any, answer: Decisions | LayaError) -> None:
        """Respond without waiting for the batch's other requests to be decided."""
        final = self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        request.get_response_sender().send(self._respond(request, answer), final)

    def _admit(self, request: Any, warming_up: bool) -> Request | LayaError:
        if self._was_slow and request.is_cancelled():
            return Unavailable("the caller cancelled the request")
        parameters = json.loads(text) if len(text := request.parameters()) > 2 else {}
        try:
            if self._checks_keys and not warming_up:
                self._service.authorize(_api_key(parameters))
        except LayaError as error:
            return error
        try:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        except Exception:  # left uncaught, it would fail the batch and show the server's paths
            return InvalidInput("an input's data does not match its shape")
        inputs |= {name: x.ravel().tolist() for name, x in inputs.items() if x.dtype == object}
        try:
            options = RequestOptions.read(parameters.get)
            self._service.check_size(size := sum(map(_size_in_bytes, inputs.values())))
            admitted = tensors.admit(self._service, None, inputs, options)
        except LayaError as error:
            return error
        admitted.size = size
        if (request_id := request.request_id()) or parameters:
            admitted.caller = Caller.of(request_id, {k.lower(): v for k, v in parameters.items()})
        if warming_up:  # explaining never fails a request, and is neither counted nor traced
            admitted.options = options._replace(explain=True)
        return admitted

    def _respond(self, request: Any, answer: Decisions | LayaError) -> Any:
        triton = self._triton
        if isinstance(answer, LayaError):
            code = getattr(
                triton.TritonError, _TRITON_ERROR_CODES.get(answer.grpc_code, "UNAVAILABLE")
            )
            return triton.InferenceResponse(error=triton.TritonError(str(answer)[:800], code))
        outputs = []
        for name in request.requested_output_names():
            data = tensors.output(name, answer)
            array = np.array(data, object)[:, None] if isinstance(data, list) else data.copy()
            outputs.append(triton.Tensor(name, array))
        return triton.InferenceResponse(outputs)

    def _check_stub(self) -> None:
        original = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
        tensor = self._triton.Tensor("check", original)
        if not np.array_equal(
            self._triton.Tensor.from_dlpack("check", tensor).as_numpy(), original
        ):
            raise BundleError(
                f"this Triton's Python stub corrupts tensors with NumPy {np.__version__}; "
                "install numpy<2 in its environment, or use a newer Triton"
            )


def checks_api_keys(settings: Settings) -> bool:
    """Return whether the backend checks keys. Triton itself can check only one, which is fixed."""
    return bool(settings.api_key_file) or " " in (settings.api_key or "")


def _ask_serve_for_restart() -> None:
    if path := os.environ.get(RESTART_FILE):
        Path(path).touch()


def _api_key(parameters: dict[str, Any]) -> str | None:
    headers = {name.lower(): str(value) for name, value in parameters.items()}
    on_grpc, on_http = (headers.get(name.lower(), "") for name in KEY_HEADERS)
    return on_grpc or bearer_token(on_http)


def _size_in_bytes(data: Any) -> int:
    return sum(map(len, data)) if isinstance(data, list) else int(data.nbytes)


def _settings(config: dict[str, Any], args: dict[str, str]) -> Settings:
    """Resolve the settings. `laya.*` parameters in config.pbtxt override the environment.

    Triton's instance count is the default for `replicas`, and the instance's placement sets
    `device`. Both also override the environment. Instances of the kind MODEL have no placement, and
    take the GPUs in turn.
    """
    overrides: dict[str, Any] = {
        name.removeprefix("laya."): parameter["string_value"]
        for name, parameter in config.get("parameters", {}).items()
        if name.startswith("laya.")
    }
    # A GPU group has `count` instances on each of its GPUs, which Triton has listed.
    groups = config["instance_group"]
    overrides.setdefault("replicas", sum(g["count"] * len(g.get("gpus") or [0]) for g in groups))
    if args["model_instance_kind"] != "MODEL":
        on_gpu = args["model_instance_kind"] == "GPU"
        overrides["device"] = args["model_instance_device_id"] if on_gpu else -1
    settings = Settings.resolve(**overrides)
    if settings.route_by:
        raise BundleError("route_by does not work on Triton; name the model in each request")
    if args["model_instance_kind"] == "MODEL":  # its name ends in its index within the group
        index = args["model_instance_name"].rpartition("_")[2]
        return gpus.for_replica(settings, int(index) if index.isdecimal() else 0)
    return settings
