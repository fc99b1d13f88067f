"""`laya-plugins doctor`."""

import platform
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Json
from shared_core.api.errors import LayaError
from shared_core.api.extras import MissingExtraError, require
from shared_core.api.settings import Settings


def doctor(
    bundle: Annotated[
        Path | None,
        typer.Argument(metavar="[BUNDLE]", help="Show which backends can run this bundle's model."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show which backends (rungs) and platforms work on this machine.

    For each one that does not work, the reason is shown.
    """
    from shared_core.toolkit.pipelines import Machine, SharedResources, build_pipeline

    settings = Settings.resolve()
    machine = Machine.here(settings)
    ladder = build_pipeline(bundle, SharedResources.offline(settings)).ladder if bundle else None
    rungs = ladder.status if ladder else _probe_rungs(settings)
    gpu = _gpu_summary(settings, rungs, ladder.gpu.min_rows if ladder and ladder.gpu else None)
    platforms = {"ray": _ray, "bento": _bento, "triton": _triton}
    report = {
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("laya-plugins", "numpy", "numba")},
        "cpu": machine.cpu,
        "cpus_a_replica": machine.cpus,
        "gpu": gpu,
        "providers": ", ".join(machine.providers),
        "rungs": rungs,
        "platforms": {name: _status(probe) for name, probe in platforms.items()},
    }
    tables.show(report, as_json)


def _gpu_summary(settings: Settings, rungs: dict[str, str], min_rows: int | None) -> str:
    from shared_core.toolkit.models import gpus

    if not gpus.count():
        return "none"
    found, state = f"{gpus.count()} found", rungs.get("cuda", "")
    if state.startswith("down") and gpus.has_gpu(settings):
        return f"WARNING: {found} and unused, as rung cuda is {state}"
    if not state.startswith("up"):
        return f"{found}, and left out by the settings or by the model's factory"
    sizes = f", for batches of {max(min_rows, 1):,} or more" if min_rows is not None else ""
    return f"{found}; device {settings.device} is used{sizes}"


def _status(probe: Callable[[], str]) -> str:
    try:
        return f"up: {probe()}"
    except (LayaError, MissingExtraError) as reason:
        return f"down: {reason}"
    except Exception as error:
        return f"down: {error!r}"


def _probe_rungs(settings: Settings) -> dict[str, str]:
    """Report each rung's status without a bundle, by trying it on a tiny ONNX graph."""
    import numpy as np
    import onnx.parser

    from shared_core.toolkit.models import RungDownError, gpu_libraries, gpus, onnx_session

    graph = '<ir_version: 9, opset_import: ["" : 19]>'
    graph += "g (float[1, 1] x) => (float[1, 1] y) { y = MatMul(x, x) }"
    model, inputs = onnx.parser.parse_model(graph), {"x": np.ones((1, 1), np.float32)}

    def session(provider: str) -> str:
        try:
            onnx_session.open_session(model.SerializeToString(), provider, 1, settings.device).run(
                None, inputs
            )
        except RungDownError as reason:
            return f"down: {reason}"
        return "up"

    def trees_on_gpu() -> str:
        try:
            gpu_libraries.require_numba_cuda()
            from shared_core.toolkit.trees import try_gpu

            try_gpu(settings.device)
        except RungDownError as reason:
            return f"down: {reason}"
        return "up"

    def cuda() -> str:
        if not gpus.has_gpu(settings):
            return "down: device is -1" if gpus.count() else "down: there is no NVIDIA GPU"
        trees, networks = trees_on_gpu(), session(onnx_session.CUDA)
        if trees == networks:
            return trees
        return f"{trees.replace('down', 'down for trees', 1)}; and for networks it is {networks}"

    def compiled() -> str:
        from shared_core.toolkit import trees  # noqa: F401  (the import compiles the kernels)

        return "for trees, linear models and small MLPs"

    def reference() -> str:
        from onnx.reference import ReferenceEvaluator

        ReferenceEvaluator(model).run(None, inputs)
        return "for small graphs"

    return {
        "cuda": cuda(),
        "compiled": _status(compiled),
        "cpu": session(onnx_session.CPU),
        "reference": _status(reference),
        "rules": "up: for bundles with fallback_actions",
    }


def _ray() -> str:
    require("ray", "ray")
    import ray_deployment  # noqa: F401

    return f"Ray {metadata.version('ray')}"


def _bento() -> str:
    require("bento", "bentoml", "grpc_health")
    import bento_service.grpc_server  # noqa: F401

    return f"BentoML {metadata.version('bentoml')}"


def _triton() -> str:
    if on_path := shutil.which("tritonserver"):
        return on_path
    from laya_plugins.deploy.serve import triton_wheel

    triton_wheel._check_machine()
    return f"from {triton_wheel.WHEEL}, which `serve` installs once"
