"""Writes the Kubernetes manifests of an export."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from laya_plugins.deploy.export.files import render
from shared_core.api.settings import ENV_PREFIX
from shared_core.toolkit.bundles import digest_of
from shared_core.toolkit.pipelines import Pipeline

MANIFESTS = "kubernetes.yaml"


class Container(NamedTuple):
    """What differs between the platforms' pods."""

    image: str | None
    """By default, the bundle's name and digest."""
    user: int
    start: Mapping[str, Sequence[str]]
    """The container's `command` or `args`."""
    environment: Mapping[str, str]
    metrics_port: int


def kubernetes_name(name: str) -> str:
    """Return a valid Kubernetes name. If `name` had to change, a hash keeps it unique."""
    label = re.sub(r"[^a-z0-9]+", "-", name.lower())[:31].strip("-")
    return "-".join(filter(None, ["laya", label, digest_of(name)[:8] * (label != name)]))


def security_contexts(user: int) -> dict[str, str]:
    """Return the templates' values for the `restricted` level of the Pod Security Standards."""
    pod = {"runAsNonRoot": True, "runAsUser": user, "seccompProfile": {"type": "RuntimeDefault"}}
    container = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return {"pod_security": json.dumps(pod), "container_security": json.dumps(container)}


def write_deployment(folder: Path, pipeline: Pipeline, container: Container, gpu: bool) -> None:
    """Write a Deployment, its Services and its disruption budget."""
    manifest = pipeline.manifest
    name, redis_url = kubernetes_name(manifest.name), f"{ENV_PREFIX}REDIS_URL"
    variables: list[object] = [{"name": k, "value": v} for k, v in container.environment.items()]
    # No pod knows of the others, so without this each would count only its own records.
    if manifest.windowed_features or manifest.live_lists:
        secret = {"name": f"{name}-settings", "key": redis_url}
        variables.append({"name": redis_url, "valueFrom": {"secretKeyRef": secret}})
    [(start_key, arguments)] = container.start.items()
    values = security_contexts(container.user) | {
        "name": name,
        "image": json.dumps(container.image or f"{name}:{pipeline.bundle.digest[:12]}"),
        "start": f"{start_key}: {json.dumps(arguments)}",
        "variables": "".join(f"\n            - {json.dumps(variable)}" for variable in variables),
        "metrics_port": container.metrics_port,
        "resources": json.dumps(
            {"cpu": 2, "memory": "3Gi"} | ({"nvidia.com/gpu": 1} if gpu else {})
        ),
    }
    (folder / MANIFESTS).write_text(render(MANIFESTS, values))
