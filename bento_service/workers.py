"""Loads bundles in a BentoML worker, and connects them to BentoML."""

import os
import signal
from collections.abc import Sequence

import bentoml

from bento_service.metrics import open_sink
from shared_core.api.settings import Settings
from shared_core.bundle.folder import BundlePath
from shared_core.serving.service import Service
from shared_core.system import gpus


def load(bundles: Sequence[BundlePath], settings: Settings) -> Service:
    """Load bundles on this worker's own GPU. BentoML shows every worker all of the service's."""
    return Service.load(bundles, gpus.for_replica(settings, _worker_index()))


def attach(service: Service) -> None:
    """Tell the service if this is not the first worker, and start publishing its metrics."""
    # A user can set BentoML's `workers` without setting `replicas`.
    if _worker_index():
        service.expect_peers()
    service.publish(open_sink(service.settings))
    # The worker finishes its calls and ends, and BentoML then starts another.
    service.call_when_gpu_is_lost(lambda: os.kill(os.getpid(), signal.SIGTERM))


def _worker_index() -> int:
    return int(bentoml.server_context.worker_index or 1) - 1
