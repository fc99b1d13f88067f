"""Starts each real platform for the tests, and builds inputs for the stock tritonclient."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as triton

from bento_service.grpc_server import GrpcServer
from laya_plugins.cli.options import PlatformName
from laya_plugins.deploy.serve import triton_wheel
from laya_plugins.deploy.serve.server import launch
from laya_plugins.errors import LaunchError
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PROGRAM = str(Path(sys.executable).with_name("laya-plugins"))

KEY = "s3cret=:key"
HEADERS = {"triton-grpc-protocol-api-key": KEY}
TOKEN = "a-token-for-ray"
BEARER = {"Authorization": f"Bearer {KEY}"}


def need(platform):
    """Skip where Triton cannot run, except in CI."""
    if platform == "triton" and not shutil.which("tritonserver"):
        try:
            triton_wheel._check_machine()
        except LaunchError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def serve(platform, plan):
    need(platform)
    return (
        _in_process(plan)
        if platform == "in-process"
        else launch(PlatformName(platform).platform(), plan)
    )


@contextlib.contextmanager
def _in_process(plan):
    async def start():
        server = GrpcServer(Endpoint(service))
        await server.start()
        return server

    service, loop = Service.load(plan.bundles, plan.settings), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield SimpleNamespace(address=plan.address(plan.settings.grpc_port), url=None)
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        service.close()


def tensor(name, data):
    """Build a tritonclient input from a list of records or an array."""
    if isinstance(data, list):
        texts = [r if isinstance(r, bytes) else json.dumps(r).encode() for r in data]
        data = np.array(texts, object).reshape(-1, 1)
    infer_input = triton.InferInput(name, data.shape, triton.np_to_triton_dtype(data.dtype))
    return infer_input.set_data_from_numpy(data)


def details(result):
    return [json.loads(text) for text in result.as_numpy("details").ravel()]


def batch_of(decision):
    """Return the batch part of a decision's id, which has the form `<batch>-<row>`."""
    return decision.id.rpartition("-")[0]
