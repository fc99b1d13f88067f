"""What a service says of itself, and that it leaves the host's logging alone."""

import asyncio
import logging
import subprocess
import sys

from tritonclient.grpc import service_pb2

from laya_plugins import Runtime
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service


def test_a_draining_service_is_live_but_not_ready(bundle):
    async def probes():
        paths = "/v2/health/live", "/v2/health/ready", f"/v2/models/{runtime.name}/ready"
        statuses = [(await endpoint.http("GET", path, {}, None)).status for path in paths]
        reply = await endpoint.grpc("ServerReady", b"", None)
        return *statuses, service_pb2.ServerReadyResponse.FromString(reply).ready

    with Runtime.load(bundle()) as runtime:
        endpoint = Endpoint(Service([runtime]))
        assert asyncio.run(probes()) == (200, 200, 200, True)
        endpoint.service.is_draining = True
        assert asyncio.run(probes()) == (200, 503, 503, False)


def test_by_default_the_log_is_the_hosts(bundle):
    with Runtime.load(bundle()):
        log = logging.getLogger("laya_plugins")
        assert (log.handlers, log.level, log.propagate) == ([], logging.NOTSET, True)


def test_opentelemetry_is_not_imported_unless_it_is_configured(bundle):
    code = f"""
import asyncio, sys
from laya_plugins import Runtime
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service

async def body():
    yield b'{{"records": [{{"amount": 1}}]}}'

endpoint = Endpoint(Service([Runtime.load({str(bundle())!r})]))
headers = {{"traceparent": "00-" + "1" * 32 + "-" + "2" * 16 + "-01"}}
reply = asyncio.run(endpoint.http("POST", "/v1/decide", headers, body()))
print(reply.status, "opentelemetry" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "200 False\n"
