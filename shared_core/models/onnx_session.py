"""Opening ONNX Runtime sessions, and failing if one would not run on the requested provider."""

import os
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from shared_core.models import gpu_libraries
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.stages.ladder.base import RungDownError
from shared_core.system import forks, timeouts

# Official builds upload usage events unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

GPU_OPERATORS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU")
"""The work that a GPU is for. ONNX Runtime has no CUDA kernel for trees, SVMs or linear models."""
_MODEL_OPERATORS = ("TreeEnsemble", "SVM", "Linear")

Run = Callable[[dict[str, NDArray[Any]]], NDArray[Any]]
"""Runs a graph on its inputs, by name, and returns its one output."""


def providers() -> list[str]:
    """Return the execution providers that this build of ONNX Runtime has."""
    return list(onnxruntime.get_available_providers())


def open_run(
    graph: OnnxGraph, provider: str, threads: int, device: int, hang_ms: float = 1e9
) -> Run:
    """Open a session, and return a function that runs the graph in it.

    A call raises `HangError` if it takes longer than `hang_ms` and also far longer than is expected
    for its size.
    """
    session, outputs = open_session(graph.serialized, provider, threads, device), [graph.output]
    if provider != CPU:
        return timeouts.TimeoutWorker(
            _run_with_io_binding(session, graph), timeouts.elements, hang_ms / 1000
        )
    run = getattr(session, "_sess", session).run  # the wrapper's checks cost a fifth of a call
    return timeouts.interruptible(
        lambda inputs, options: run(outputs, inputs, options)[0],
        onnxruntime.RunOptions,
        hang_ms / 1000,
    )


class ClosableRun:
    """A `Run` whose session can be closed to save memory. The next call opens it again."""

    def __init__(self, open_again: Callable[[], Run]) -> None:
        self._open, self._lock = open_again, forks.work_lock()
        self._run: Run | None = open_again()

    def __call__(self, inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
        if (run := self._run) is None:
            with self._lock:
                run = self._run = self._run or self._open()
        return run(inputs)

    def close(self) -> None:
        self._run = None


def _run_with_io_binding(session: Any, graph: OnnxGraph) -> Run:
    """Return a `Run` with I/O binding: inputs go to the device once, and only scores come back."""
    if any(tensor.dtype.kind == "O" for tensor in graph.inputs):  # strings cannot be bound
        return lambda inputs: session.run([graph.output], inputs)[0]
    binding = session.io_binding()

    def run(inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(graph.output)  # each time, or it keeps the last batch's shape
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]  # type: ignore[no-any-return]

    return run


def open_session(model: bytes, provider: str, threads: int, device: int) -> Any:
    """Return an `InferenceSession` for a serialised model.

    Raises:
        RungDownError: The provider is unavailable, cannot load the model, or would leave the main
            work on the CPU.
    """
    if provider not in providers():
        remedy = gpu_libraries.remedy_for_missing_provider()
        raise RungDownError(f"this build of ONNX Runtime has no {provider}; {remedy}", "install")
    if provider == CUDA:
        gpu_libraries.preload(onnxruntime)
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":  # in case onnxruntime was imported earlier
        onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures are raised, and the ladder logs them
    # Idle threads that spin take the cores that the server's own work needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # TF32 would take scores further than 1e-5 from the CPU's.
    cuda = {"device_id": str(device), "use_tf32": "0"}
    try:
        session = onnxruntime.InferenceSession(
            model, options, [(provider, cuda if provider == CUDA else {})], enable_fallback=0
        )
    except Exception as error:
        if provider == CUDA and "CUDA" in str(error):
            raise gpu_libraries.start_failure(error) from None
        raise RungDownError(f"ONNX Runtime cannot load the model: {error}") from None
    if provider != CPU:
        _check_placement(session, provider)
    if threads != 1:  # freeing it waits for its threads, which a forked child does not have
        forks.never_free_in_child(session._sess)
    return session


def _check_placement(session: Any, provider: str) -> None:
    """Raise `RungDownError` if the main work would run on the CPU instead of on `provider`.

    ONNX Runtime moves whatever a provider cannot run to the CPU, with at most a warning. That is
    accepted for trees that read the output of layers on the GPU.
    """
    if provider not in session.get_providers():
        raise gpu_libraries.start_failure(f"{provider} could not be loaded")
    parts = session.get_provider_graph_assignment_info()
    operators = [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]
    main_work = [pair for pair in operators if any(name in pair[1] for name in GPU_OPERATORS)]
    on_cpu = {operator for place, operator in operators if place == CPU}
    if not main_work:  # then it is enough that the GPU gets a part, and no model is left behind
        main_work = [pair for pair in operators if pair[1].startswith(_MODEL_OPERATORS)]
    if any(place == provider for place, _ in operators):
        on_cpu = {operator for place, operator in main_work if place == CPU}
    if on_cpu:
        raise RungDownError(
            f"{provider} would leave {', '.join(sorted(on_cpu))} on the CPU; serve this model "
            "without a GPU"
        )
