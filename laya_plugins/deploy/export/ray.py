"""Exports a bundle for a Ray cluster: a Serve config, a KubeRay `RayService` and a Dockerfile."""

import json
import math
import textwrap
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from laya_plugins import offline
from laya_plugins.deploy.export.files import copy_bundle, model_setting, new_folder, render
from laya_plugins.deploy.export.kubernetes import kubernetes_name, security_contexts
from laya_plugins.deploy.export.wheel import extras_for, install_command, write_wheel
from shared_core.api.extras import require
from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import Manifest, archive
from shared_core.toolkit.wire import transport_limit

MESSAGE_LIMIT_VARIABLE = "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE"
RAY_USER = 1000


class Autoscaling(NamedTuple):
    min_replicas: int
    max_replicas: int
    gpus: float
    """The share of a GPU that each replica gets, from 0 to 1."""


def export(
    bundle: Path, target: Path, autoscaling: Autoscaling, image: str | None, uri: str | None
) -> None:
    """Write the Ray project for `bundle` to the new folder `target`.

    With a `uri`, the bundle is written as a zip file for the user to upload under that URI. Without
    one, the Dockerfile copies the bundle into the image.
    """
    require("ray", "ray")
    pipeline = offline.load_on_cpu(bundle)
    manifest, digest = pipeline.manifest, pipeline.bundle.digest[:12]
    name = kubernetes_name(manifest.name)
    factories = model_setting(manifest)
    replicas_per_pod = int(1 / autoscaling.gpus) if autoscaling.gpus else 1
    limits = {"cpu": replicas_per_pod + 1, "memory": f"{2 * replicas_per_pod + 1}Gi"}
    extras = ["ray", *extras_for(manifest, bool(autoscaling.gpus))]
    with new_folder(target) as draft:
        if uri:
            with (draft / f"{name}-{digest}.zip").open("wb") as file:
                archive.write(pipeline.bundle.root, file)
        else:
            copy_bundle(pipeline.bundle.root, draft / f"{name}-{digest}")
        bundle_location = f"{uri.rstrip('/')}/{name}-{digest}.zip" if uri else f"{name}-{digest}"
        min_pods = math.ceil(autoscaling.min_replicas / replicas_per_pod)
        values = (
            autoscaling._asdict()
            | security_contexts(RAY_USER)
            | {
                "name": name,
                "version": json.dumps(manifest.version),
                "digest": digest,
                "model": factories and f"\n      model: {factories}",
                "bundle": json.dumps(bundle_location),
                "image": json.dumps(image or f"{name}:{'latest' if uri else digest}"),
                "ray": metadata.version("ray"),
                "replicas_per_pod": replicas_per_pod,
                "min_pods": min_pods,
                "min_available": min_pods - 1,
                "max_pods": math.ceil(autoscaling.max_replicas / replicas_per_pod),
                "resources": json.dumps(
                    limits | ({"nvidia.com/gpu": 1} if autoscaling.gpus else {})
                ),
                "install": install_command(f"/tmp/dist/{write_wheel(draft / 'dist').name}", extras),
                "message_limit": message_limit(Settings.resolve(), [manifest]),
                "copy": "" if uri else f"COPY {bundle_location}/ {bundle_location}/",
            }
        )
        pod_serve_config = render("serve.yaml", values | {"host": "0.0.0.0"})
        values |= {"host": "127.0.0.1", "serve": textwrap.indent(pod_serve_config, "    ").rstrip()}
        for file_name in ("serve.yaml", "rayservice.yaml"):
            (draft / file_name).write_text(render(file_name, values), encoding="utf-8")
        (draft / "Dockerfile").write_text(render("ray.Dockerfile", values), encoding="utf-8")


def message_limit(settings: Settings, manifests: Sequence[Manifest]) -> int:
    """Return the size above which Ray should refuse a gRPC message unread.

    Ray applies the same limit to responses, so it also has room for the largest request's answers.
    """
    classes = [manifest.model.classes for manifest in manifests]
    score_bytes = max((sum(len(name.encode()) + 32 for name in c) for c in classes), default=0)
    answer_bytes = settings.max_records * (2048 + score_bytes)
    return min(max(transport_limit(settings), answer_bytes), 2**31 - 1)
