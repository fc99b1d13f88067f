"""Connects a worker's loaded bundles to BentoML."""

import bentoml

from bento_service.metrics import BentoSink
from shared_core.serving.service import Service


def attach(service: Service) -> None:
    """Tell the service if this is not the first worker, and start publishing its metrics."""
    # A user can set BentoML's `workers` without setting `replicas`.
    if (bentoml.server_context.worker_index or 1) > 1:
        service.expect_peers()
    service.publish(BentoSink(service.settings))
