"""Exports a bundle as a project that `bentoml build` turns into a Bento."""

import json
from pathlib import Path

from bento_service.names import service_name
from laya_plugins.deploy.export.files import copy_bundle, model_setting, new_folder
from laya_plugins.deploy.export.wheel import extras_for, requirements, write_wheel
from laya_plugins.offline import load
from shared_core.toolkit.bundles import Folder

_SERVICE = """\
from pathlib import Path

import bentoml

from bento_service import LayaService


@bentoml.service(name="{name}", **LayaService.config)
class Service(LayaService.inner):
    bundles = (Path(__file__).parent / "bundle",)
"""

_BENTOFILE = """\
service: "service:Service"
include: ["service.py", "bundle/"]
envs:
  - {{ name: BENTOML_DO_NOT_TRACK, value: "True" }}{model}
python:
  packages: {packages}
  wheels: ["{wheel}"]  # a copy of the laya-plugins installation that wrote this project
  lock_packages: false
"""


def export(bundle: Path, target: Path) -> None:
    """Write the BentoML project for `bundle` to the new folder `target`."""
    manifest = load(bundle).manifest
    with new_folder(target) as draft:
        copy_bundle(Folder(bundle).root, draft / "bundle")
        (draft / "service.py").write_text(_SERVICE.format(name=service_name(manifest.name)))
        wheel = write_wheel(draft / "dist").relative_to(draft).as_posix()
        factories = model_setting(manifest)
        model_env = f"\n  - {{ name: LAYA_PLUGINS_MODEL, value: {factories} }}" if factories else ""
        packages = json.dumps(requirements("bento", *extras_for(manifest)))
        (draft / "bentofile.yaml").write_text(
            _BENTOFILE.format(packages=packages, wheel=wheel, model=model_env)
        )
