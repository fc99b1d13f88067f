"""ONNX Runtime sessions that run where they were asked to, or say why not."""

import os
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from shared_core.models.onnx_graph import Graph
from shared_core.models.seam import RungDownError

# Official builds upload usage events unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

_MAIN_WORK = ("TreeEnsemble", "SVM", "Linear", "MatMul", "Gemm", "Conv", "Attention")

Run = Callable[[dict[str, NDArray[Any]]], NDArray[Any]]
"""From a graph's inputs to its one output."""


def providers() -> list[str]:
    return list(onnxruntime.get_available_providers())


def open_run(graph: Graph, provider: str, threads: int, device: int) -> Run:
    session = open_session(graph.serialized, provider, threads, device)
    run = getattr(session, "_sess", session).run  # the wrapper's checks cost a fifth of a call
    outputs = [graph.output]
    return lambda inputs: run(outputs, inputs, None)[0]


def open_session(model: bytes, provider: str, threads: int, device: int) -> Any:
    if provider not in providers():
        raise RungDownError(f"this build of ONNX Runtime has no {provider}")
    if provider == CUDA and device < 0:
        raise RungDownError("this replica has been given no GPU")
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":  # in case it had been loaded before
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
        raise RungDownError(f"ONNX Runtime cannot load the model: {error}") from None
    if provider != CPU:
        _check_placement(session, provider)
    return session


def _check_placement(session: Any, provider: str) -> None:
    """ONNX Runtime moves to the CPU what a provider cannot run, with at most a warning."""
    if provider not in session.get_providers():
        raise RungDownError(f"{provider} did not start; check the driver and its libraries")
    parts = session.get_provider_graph_assignment_info()
    on_cpu = {node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()}
    if any(part.ep_name == provider for part in parts):
        on_cpu = {name for name in on_cpu if any(work in name for work in _MAIN_WORK)}
    if on_cpu:
        raise RungDownError(f"{provider} would leave {', '.join(sorted(on_cpu))} on the CPU")
