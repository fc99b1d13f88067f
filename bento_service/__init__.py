"""Serves bundles on BentoML. `docs/bentoml.md` shows each way to use this package."""

from shared_core.api.extras import require as _require

_require("bento", "bentoml", "grpc_health", "grpc_reflection")

from bento_service.runner import make_runner  # noqa: E402
from bento_service.service import LayaService  # noqa: E402

__all__ = ["LayaService", "make_runner"]
