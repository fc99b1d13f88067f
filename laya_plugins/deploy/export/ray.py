"""What deploys a bundle on a Ray cluster: a Serve config, a KubeRay `RayService`, and its image."""

import json
import math
import re
import textwrap
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import NamedTuple

from laya_plugins import offline
from laya_plugins.deploy.export.files import copy_bundle, new_folder, python_models
from laya_plugins.deploy.export.wheel import extras_for, write_wheel
from shared_core.api.extras import require
from shared_core.toolkit.bundles import archive, digest_of


class Autoscaling(NamedTuple):
    min_replicas: int
    max_replicas: int
    gpus: float
    """For each replica: at most one."""


def export(
    bundle: Path, target: Path, scale: Autoscaling, image: str | None, uri: str | None
) -> None:
    """With a `uri`, the bundle is an archive to put under it. Without, it goes in the image."""
    require("ray", "ray")
    pipeline = offline.load(bundle)
    manifest, digest = pipeline.manifest, pipeline.bundle.digest[:12]
    name = _label(manifest.name)
    factories = python_models(manifest)
    a_pod = int(1 / scale.gpus) if scale.gpus else 1
    limits = {"cpu": a_pod + 1, "memory": f"{2 * a_pod + 1}Gi"}
    with new_folder(target) as draft:
        if uri:
            with (draft / f"{name}-{digest}.zip").open("wb") as file:
                archive.write(pipeline.bundle.root, file)
        else:
            copy_bundle(pipeline.bundle.root, draft / f"{name}-{digest}")
        place = f"{uri.rstrip('/')}/{name}-{digest}.zip" if uri else f"{name}-{digest}"
        values = scale._asdict() | {
            "name": name,
            "version": json.dumps(manifest.version),
            "digest": digest,
            "model": factories and f"\n      model: {factories}",
            "bundle": json.dumps(place),
            "image": json.dumps(image or f"{name}:{'latest' if uri else digest}"),
            "ray": metadata.version("ray"),
            "replicas_a_pod": a_pod,
            "min_pods": math.ceil(scale.min_replicas / a_pod),
            "max_pods": math.ceil(scale.max_replicas / a_pod),
            "resources": json.dumps(limits | ({"nvidia.com/gpu": 1} if scale.gpus else {})),
            "wheel": write_wheel(draft / "dist").name,
            "extras": ",".join(["ray", *extras_for(manifest)]),
            "flavour": "-gpu" if scale.gpus else "",
            "on_gpu": " \\\n && pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
            * bool(scale.gpus),
            "copy": "" if uri else f"COPY {place}/ {place}/",
        }
        in_pods = _filled("serve.yaml", values | {"host": "0.0.0.0"})
        values |= {"host": "127.0.0.1", "serve": textwrap.indent(in_pods, "    ").rstrip()}
        for file_name in ("serve.yaml", "rayservice.yaml", "Dockerfile"):
            (draft / file_name).write_text(_filled(file_name, values), encoding="utf-8")


def _label(name: str) -> str:
    """As Kubernetes wants one. A hash keeps apart the names that would become the same."""
    label = re.sub(r"[^a-z0-9]+", "-", name.lower())[:31].strip("-")
    return "-".join(filter(None, ["laya", label, digest_of(name)[:8] * (label != name)]))


def _filled(name: str, values: dict[str, object]) -> str:
    template = resources.files("laya_plugins.deploy.export") / "ray_templates" / name
    return Template(template.read_text()).substitute(values)
