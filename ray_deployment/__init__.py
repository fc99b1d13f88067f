"""Serves bundles on Ray Serve. `docs/ray.md` shows each way to use this package."""

from shared_core.api.extras import require as _require

_require("ray", "ray")

from ray_deployment.app import build_app  # noqa: E402
from ray_deployment.batch import batch_predictor  # noqa: E402
from ray_deployment.deployment import LayaDeployment  # noqa: E402
from ray_deployment.ingress import GrpcIngress, add_grpc_service  # noqa: E402

__all__ = ["GrpcIngress", "LayaDeployment", "add_grpc_service", "batch_predictor", "build_app"]
