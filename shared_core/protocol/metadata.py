"""The protocol's descriptions of a server and of a model, in their JSON form."""

from importlib import metadata
from typing import Any

from shared_core.api.errors import UnknownModel, show
from shared_core.pipeline.pipeline import Pipeline
from shared_core.protocol import tensors
from shared_core.protocol.description import describe
from shared_core.serving.service import Service

PLATFORM = "laya-plugins"


def of_server() -> dict[str, Any]:
    extensions = ["model_configuration", "binary_tensor_data", "parameters"]
    return {"name": PLATFORM, "version": metadata.version(PLATFORM), "extensions": extensions}


def pipeline_of(service: Service, name: str, version: str) -> Pipeline:
    """Return the pipeline that serves a model, or raise `UnknownModel`."""
    pipeline = service.pipeline(name)
    if version not in ("", "1", pipeline.manifest.version):  # "1" is many clients' default
        raise UnknownModel(f"{show(name)} has no version {show(version)}; leave it empty")
    return pipeline


def is_model_ready(service: Service, name: str, version: str) -> bool:
    try:
        return service.is_ready and bool(pipeline_of(service, name, version))
    except UnknownModel:
        return False


def of_model(pipeline: Pipeline) -> dict[str, Any]:
    def described(specs: list[tensors.TensorSpec]) -> list[dict[str, Any]]:
        return [{"name": s.name, "datatype": s.datatype, "shape": [-1, s.width]} for s in specs]

    return {
        "name": pipeline.manifest.name,
        "versions": [pipeline.manifest.version],
        "platform": PLATFORM,
        "inputs": described(tensors.inputs_of(pipeline)),
        "outputs": described(tensors.outputs_of(pipeline)),
    }


def config_of(service: Service, name: str, version: str) -> dict[str, Any]:
    """Return what Triton's `ModelConfig` says of the same bundle, with its schemas."""

    def described(specs: list[tensors.TensorSpec], **keys: Any) -> list[dict[str, Any]]:
        types = (f"TYPE_{spec.datatype.replace('BYTES', 'STRING')}" for spec in specs)
        pairs = zip(specs, types, strict=True)
        return [{"name": s.name, "data_type": t, "dims": [s.width], **keys} for s, t in pairs]

    pipeline, properties = pipeline_of(service, name, version), schemas_of(service, name)
    return {
        "name": pipeline.manifest.name,
        "platform": PLATFORM,
        "max_batch_size": min(service.settings.max_records, 2**31 - 1),
        "input": described(tensors.inputs_of(pipeline), optional=True),
        "output": described(tensors.outputs_of(pipeline)),
        "dynamic_batching": {},
        "parameters": {key: {"string_value": text} for key, text in properties.items()},
    }


def schemas_of(service: Service, name: str) -> dict[str, str]:
    return describe(service.runtime(name)).properties
