"""Exports a bundle as a model version in a Triton model repository."""

import json
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import TYPE_STRING, ModelConfig

from laya_plugins.deploy.export import kubernetes
from laya_plugins.deploy.export.files import copy_bundle, model_setting, new_folder
from laya_plugins.deploy.export.wheel import extras_for, install_command, write_wheel
from laya_plugins.errors import UsageError
from shared_core.api.settings import Settings
from shared_core.toolkit.models import gpus
from shared_core.toolkit.pipelines import (
    Pipeline,
    SharedResources,
    TensorSpec,
    build_pipeline,
    inputs_of,
    outputs_of,
)
from triton_backend.model import BUNDLE

_MODEL = f'''\
"""Written by `laya-plugins export triton`. It serves the bundle in {BUNDLE}/, beside this file."""

from triton_backend import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''

_CONFIG = """\
# Written by `laya-plugins export triton`, which never changes it again: edit it as you like.
name: {name}
backend: "python"
# The model receives every queued request, and itself enforces max_records and max_queue_rows.
# Triton's own max_queue_size would stall some requests for up to half a second.
# Triton reads and queues requests of any size before the model can refuse them, and deeply nested
# JSON can crash its HTTP port. See "Protecting your own Triton" in laya-plugins' docs/triton.md.
max_batch_size: 16777216

input [
{inputs}
]
output [
{outputs}
]

# No queue delay: it would slow every single request, and batches form under load without it.
dynamic_batching {{}}
instance_group [{{ kind: {kind}, count: {settings.replicas}{gpus} }}]{gpu_comment}
model_warmup [{{
  name: "zeros"
  batch_size: 1
  inputs {{ key: "records", value {{ data_type: TYPE_STRING, dims: [1], zero_data: true }} }}
}}]

# Leave Triton's response cache off: it ignores `partial`, and is not cleared by a reload.
# To change a setting, add a parameter such as:
# parameters {{ key: "laya.batch_rows", value {{ string_value: "64" }} }}
"""

_DOCKERFILE = """\
# Written by `laya-plugins export triton`: a Triton that can run this version of the model.
# The wheel is a copy of the installation that wrote it.
# Mount the repository when you run it. kubernetes.yaml serves the copy of the bundle instead.
FROM nvcr.io/nvidia/tritonserver:26.12-py3
COPY dist/ /tmp/dist/
RUN {install}
COPY {bundle}/ {copy}/
"""


TRITON_USER = 1000
_BUNDLE_IN_IMAGE = "/opt/laya/bundle"
_METRICS_PORT = 8002


def export(
    bundle: Path, repository: Path, settings: Settings, gpu: bool = False, image: str | None = None
) -> Path:
    """Add the bundle as its model's next version, with a Dockerfile and Kubernetes manifests.

    Returns:
        The version's folder.
    """
    pipeline = load(bundle, settings)
    version = add_version(pipeline, repository, settings, "KIND_GPU" if gpu else "KIND_CPU")
    extras = extras_for(pipeline.manifest, gpu)
    install = install_command(f"/tmp/dist/{write_wheel(version / 'dist').name}", extras)
    dockerfile = _DOCKERFILE.format(install=install, bundle=BUNDLE, copy=_BUNDLE_IN_IMAGE)
    (version / "Dockerfile").write_text(dockerfile)
    # Unlike a bare Triton, `serve` applies the API key, limits bodies and restarts a dead backend.
    command = ["laya-plugins", "serve", _BUNDLE_IN_IMAGE, "--on", "triton", "--host", "0.0.0.0"]
    command += ["--metrics-port", str(_METRICS_PORT)]
    factories = () if pipeline.manifest.model.path else settings.model or ()
    environment = {"LAYA_PLUGINS_MODEL": ",".join(factories)} if factories else {}
    container = kubernetes.Container(
        image, TRITON_USER, {"command": command}, environment, _METRICS_PORT
    )
    kubernetes.write_deployment(version, pipeline, container, gpu)
    return version


def load(bundle: Path, settings: Settings) -> Pipeline:
    return build_pipeline(bundle, SharedResources.offline(gpus.without_gpu(settings.offline())))


def add_version(pipeline: Pipeline, repository: Path, settings: Settings, kind: str) -> Path:
    """Add the bundle as its model's next version. A new model gets instances of this `kind`."""
    config = _CONFIG.format(
        name=json.dumps(pipeline.manifest.name, ensure_ascii=False),
        inputs=_format_tensors(inputs_of(pipeline), ", optional: true"),
        outputs=_format_tensors(outputs_of(pipeline), ""),
        kind=kind,
        gpus=", gpus: [0]" * (kind == "KIND_GPU"),
        gpu_comment="  # `count` is for each GPU in the list" * (kind == "KIND_GPU"),
        settings=settings,
    )
    if factories := model_setting(pipeline.manifest, settings):
        config += f'parameters {{ key: "laya.model", value {{ string_value: {factories} }} }}\n'
    model_folder = repository / pipeline.manifest.name
    config_file = model_folder / "config.pbtxt"
    if config_file.exists():
        _check_same_tensors(config_file, config)
        _check_factory_is_listed(config_file, pipeline.manifest.model.factory)
    versions = [int(path.name) for path in model_folder.glob("*") if path.name.isdecimal()]
    version = model_folder / str(max(versions, default=0) + 1)
    with new_folder(version) as draft:
        copy_bundle(pipeline.bundle.root, draft / BUNDLE)
        (draft / "model.py").write_text(_MODEL)
        if not config_file.exists():
            config_file.write_text(config, encoding="utf-8")
    return version


def _format_tensors(specs: list[TensorSpec], extra: str) -> str:
    lines = []
    for name, datatype, width in specs:
        quoted, kind = json.dumps(name, ensure_ascii=False), datatype.replace("BYTES", "STRING")
        lines.append(f"  {{ name: {quoted}, data_type: TYPE_{kind}, dims: [{width}]{extra} }}")
    return ",\n".join(lines)


def _check_factory_is_listed(config_file: Path, factory: str | None) -> None:
    parsed = ModelConfig()
    text_format.Parse(config_file.read_text(encoding="utf-8-sig"), parsed, allow_unknown_field=True)
    listed = parsed.parameters["laya.model"].string_value.replace(",", " ").split()
    if factory and listed and factory not in listed:
        raise UsageError(
            f"{config_file}, which every version shares, does not name the factory {factory}; add "
            "it to the parameter laya.model there, after a comma"
        )


def _check_same_tensors(config_file: Path, config: str) -> None:
    """Check that the tensors are unchanged, since a model's versions share one config.pbtxt."""

    def tensors(text: str) -> set[tuple[Any, ...]]:
        parsed = text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
        # A text's own tensor is optional, and older configs have none.
        inputs = [t for t in parsed.input if t.data_type != TYPE_STRING or t.name == "records"]
        return {(t.name, t.data_type, *t.dims) for t in [*inputs, *parsed.output]}

    try:
        different = tensors(config_file.read_text(encoding="utf-8-sig")) ^ tensors(config)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{config_file} cannot be read ({error}); fix it or move it away"
        ) from None
    if different:
        names = ", ".join(sorted({name for name, *_ in different}))
        raise UsageError(
            f"the bundle's tensors ({names}) are not those in {config_file}, which every version "
            "shares; give the bundle a new name, or move that model's folder away"
        )
