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

_GPU_INSTALL_HINT = "for CUDA, run: pip uninstall -y onnxruntime && pip install onnxruntime-gpu"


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
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import Machine, SharedResources, build_pipeline

    settings = Settings.resolve()
    machine = Machine.here(settings)
    rungs = (
        build_pipeline(bundle, SharedResources.offline(settings)).ladder.status
        if bundle
        else _probe_rungs(settings.device)
    )
    if "this build of ONNX Runtime" in rungs.get("cuda", ""):
        rungs["cuda"] += f"; {_GPU_INSTALL_HINT}"
    platforms = {"ray": _ray, "bento": _bento, "triton": _triton}
    report = {
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("laya-plugins", "numpy", "numba")},
        "cpu": machine.cpu,
        "cpus_a_replica": machine.cpus,
        "providers": ", ".join(machine.providers),
        "rungs": rungs,
        "platforms": {name: _status(probe) for name, probe in platforms.items()},
    }
    tables.show(report, as_json)


def _status(probe: Callable[[], str]) -> str:
    try:
        return f"up: {probe()}"
    except (LayaError, MissingExtraError) as reason:
        return f"down: {reason}"
    except Exception as error:
        return f"down: {error!r}"


def _probe_rungs(device: int) -> dict[str, str]:
    """Report each rung's status without a bundle, by trying it on a tiny ONNX graph."""
    import numpy as np
    import onnx.parser

    from shared_core.toolkit.models import RungDownError, onnx_session

    graph = '<ir_version: 9, opset_import: ["" : 19]>'
    graph += "g (float[1, 1] x) => (float[1, 1] y) { y = MatMul(x, x) }"
    model, inputs = onnx.parser.parse_model(graph), {"x": np.ones((1, 1), np.float32)}

    def session(provider: str) -> str:
        try:
            onnx_session.open_session(model.SerializeToString(), provider, 1, device).run(
                None, inputs
            )
        except RungDownError as reason:
            return f"down: {reason}"
        return "up"

    def compiled() -> str:
        from shared_core.toolkit import trees  # noqa: F401  (the import compiles the kernels)

        return "for trees, linear models and small MLPs"

    def reference() -> str:
        from onnx.reference import ReferenceEvaluator

        ReferenceEvaluator(model).run(None, inputs)
        return "for small graphs"

    return {
        "cuda": session(onnx_session.CUDA),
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
