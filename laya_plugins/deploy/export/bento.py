"""Exports a bundle as a project that `bentoml build` turns into a Bento."""

import json
from pathlib import Path

from bento_service.names import service_name
from laya_plugins.deploy.export import kubernetes
from laya_plugins.deploy.export.files import copy_bundle, model_setting, new_folder
from laya_plugins.deploy.export.wheel import extras_for, write_wheel
from laya_plugins.offline import load_on_cpu
from shared_core.toolkit.bundles import Folder
from shared_core.toolkit.models import gpu_libraries

BENTO_USER = 1034

_SERVICE = """\
from pathlib import Path

import bentoml

import bento_service  # `bentoml build` needs `Service` to be the only service named here

# The wheel is a copy of the laya-plugins installation that wrote this project.
# Its extras have their own line, because uv cannot read them after a path as BentoML writes it.
image = bentoml.images.Image(lock_python_packages=False).build_include("wheels")
image.python_packages("./wheels/{wheel}", "laya-plugins[{extras}]")
{gpu_setup}envs = [
    {{"name": "BENTOML_DO_NOT_TRACK", "value": "True"}},{model}
]


@bentoml.service(
    name="{name}", image=image, envs=envs, {resources}**bento_service.LayaService.config
)
class Service(bento_service.LayaService.inner):
    bundles = (Path(__file__).parent / "bundle",)
"""

_GPU_SETUP = f"""\
# The CPU and GPU wheels of ONNX Runtime have the same files, so the GPU's is installed last.
image.run({json.dumps(f"uv pip install {gpu_libraries.REINSTALL}")})
"""


def export(bundle: Path, target: Path, gpu: bool = False, image: str | None = None) -> None:
    """Write the BentoML project for `bundle` to the new folder `target`."""
    manifest = (pipeline := load_on_cpu(bundle)).manifest
    with new_folder(target) as draft:
        copy_bundle(Folder(bundle).root, draft / "bundle")
        extras, factories = ["bento", *extras_for(manifest, gpu)], model_setting(manifest)
        model = f'\n    {{"name": "LAYA_PLUGINS_MODEL", "value": {factories}}},'
        service = _SERVICE.format(
            name=service_name(manifest.name),
            wheel=write_wheel(draft / "wheels").name,
            extras=",".join(extras),
            gpu_setup=_GPU_SETUP * ("gpu" in extras),
            model=model * bool(factories),
            resources='resources={"gpu": 1}, ' * gpu,
        )
        (draft / "service.py").write_text(service, encoding="utf-8")
        container = kubernetes.Container(
            image,
            BENTO_USER,
            {"args": ["serve", "--host", "0.0.0.0", "--port", "8000"]},
            {"LAYA_PLUGINS_GRPC_HOST": "0.0.0.0"},
            metrics_port=8000,
        )
        kubernetes.write_deployment(draft, pipeline, container, gpu)
