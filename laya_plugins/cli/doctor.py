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

_GPU_SWAP = "for CUDA, run: pip uninstall -y onnxruntime && pip install onnxruntime-gpu"


def doctor(
    bundle: Annotated[
        Path | None, typer.Argument(metavar="[BUNDLE]", help="For the rungs that can run it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show which rungs and platforms work here, or why not."""
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import Machine, SharedResources, build_pipeline

    settings = Settings.resolve()
    machine = Machine.here(settings)
    rungs = (
        build_pipeline(bundle, SharedResources.offline(settings)).ladder.status
        if bundle
        else _any_rungs(settings.device)
    )
    if "this build of ONNX Runtime" in rungs.get("cuda", ""):
        rungs["cuda"] += f"; {_GPU_SWAP}"
    platforms = {"ray": _ray, "bento": _bento, "triton": _triton}
    report = {
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("laya-plugins", "numpy", "numba")},
        "cpu": machine.cpu,
        "cpus_a_replica": machine.cpus,
        "providers": ", ".join(machine.providers),
        "rungs": rungs,
        "platforms": {name: _state(try_) for name, try_ in platforms.items()},
    }
    tables.show(report, as_json)


def _state(try_: Callable[[], str]) -> str:
    try:
        return f"up: {try_()}"
    except (LayaError, MissingExtraError) as reason:
        return f"down: {reason}"
    except Exception as error:
        return f"down: {error!r}"


def _any_rungs(device: int) -> dict[str, str]:
    """By running the smallest of graphs on each."""
    import numpy as np
    import onnx.parser

    from shared_core.toolkit.models import RungDownError, onnx_session

    graph = '<ir_version: 9, opset_import: ["" : 19]>'
    graph += "g (float[1, 1] x) => (float[1, 1] y) { y = MatMul(x, x) }"
    model, given = onnx.parser.parse_model(graph), {"x": np.ones((1, 1), np.float32)}

    def session(provider: str) -> str:
        try:
            onnx_session.open_session(model.SerializeToString(), provider, 1, device).run(
                None, given
            )
        except RungDownError as reason:
            return f"down: {reason}"
        return "up"

    def compiled() -> str:
        from shared_core.toolkit import trees  # noqa: F401  (the import compiles the kernels)

        return "for tree ensembles"

    def reference() -> str:
        from onnx.reference import ReferenceEvaluator

        ReferenceEvaluator(model).run(None, given)
        return "for small graphs"

    return {
        "cuda": session(onnx_session.CUDA),
        "compiled": _state(compiled),
        "cpu": session(onnx_session.CPU),
        "reference": _state(reference),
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
