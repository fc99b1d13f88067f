"""Exports a bundle as a project that `bentoml build` turns into a Bento."""

import json
from pathlib import Path

from bento_service.names import service_name
from laya_plugins.deploy.export.files import copy_bundle, model_setting, new_folder
from laya_plugins.deploy.export.wheel import extras_for, requirements, write_wheel
from laya_plugins.offline import load_on_cpu
from shared_core.toolkit.bundles import Folder
from shared_core.toolkit.models import gpu_libraries

_SERVICE = """\
from pathlib import Path

import bentoml

from bento_service import LayaService


@bentoml.service(name="{name}", {resources}**LayaService.config)
class Service(LayaService.inner):
    bundles = (Path(__file__).parent / "bundle",)
"""

_BENTOFILE = """\
service: "service:Service"
include: ["service.py", "bundle/"]{docker}
envs:
  - {{ name: BENTOML_DO_NOT_TRACK, value: "True" }}{model}
python:
  packages: {packages}
  wheels: ["{wheel}"]  # a copy of the laya-plugins installation that wrote this project
  lock_packages: false
"""

_GPU_SETUP = f"""\
#!/bin/sh
# The CPU and GPU wheels of ONNX Runtime have the same files, so the GPU's is installed last.
uv pip install {gpu_libraries.REINSTALL}
"""


def export(bundle: Path, target: Path, gpu: bool = False) -> None:
    """Write the BentoML project for `bundle` to the new folder `target`."""
    manifest = load_on_cpu(bundle).manifest
    with new_folder(target) as draft:
        copy_bundle(Folder(bundle).root, draft / "bundle")
        resources = 'resources={"gpu": 1}, ' if gpu else ""
        name, extras = service_name(manifest.name), extras_for(manifest, gpu)
        (draft / "service.py").write_text(_SERVICE.format(name=name, resources=resources))
        docker = ""
        if "gpu" in extras:
            (draft / "setup.sh").write_text(_GPU_SETUP)
            (draft / "setup.sh").chmod(0o755)
            docker = "\ndocker: { setup_script: setup.sh }"
        wheel = write_wheel(draft / "dist").relative_to(draft).as_posix()
        factories = model_setting(manifest)
        model_env = f"\n  - {{ name: LAYA_PLUGINS_MODEL, value: {factories} }}" if factories else ""
        packages = json.dumps(requirements("bento", *extras))
        (draft / "bentofile.yaml").write_text(
            _BENTOFILE.format(packages=packages, wheel=wheel, model=model_env, docker=docker)
        )
