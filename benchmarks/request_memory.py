"""How far each platform's memory rises when it is sent huge requests, or many large ones."""

import contextlib
import gzip
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import grpc
import httpx
import psutil

from benchmarks.measure import run
from laya_plugins.cli.options import PlatformName
from shared_core.protocol import client_codec, open_inference
from tests import bundles
from tests.platforms import faulty
from tests.platforms.test_serve import serving

MB = 1_000_000
KEY = "benchmark"


class Caller:
    def __init__(self, platform: str, address: str, url: str, control: Path) -> None:
        self._address, self._control, self._is_triton = address, control, platform == "triton"
        self._url = url + ("/v2/models/payments/infer" if self._is_triton else "/v1/decide")

    def grpc(self, size: int, key: str = KEY, compression=None) -> Callable[[], str]:
        records = [{"amount": 1, "padding": "x" * size}]
        request = client_codec.encode_request("payments", records, ["action"])

        def send() -> str:
            options = [("grpc.use_local_subchannel_pool", 1)]
            with grpc.insecure_channel(self._address, options, compression) as channel:
                infer = channel.unary_unary(f"/{open_inference.SERVICE}/ModelInfer")
                return (
                    infer.future(request, 120, [(open_inference.API_KEY_HEADER, key)]).code().name
                )

        return send

    def body(self, size: int) -> bytes:
        record = {"amount": 1, "padding": "x" * size}
        tensor = {"name": "records", "datatype": "BYTES", "shape": [1, 1]}
        on_triton = {"inputs": [tensor | {"data": [json.dumps(record)]}]}
        return json.dumps(on_triton if self._is_triton else {"records": [record]}).encode()

    def http(self, body: bytes, encoding: str = "identity") -> str:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Encoding": encoding}
        with contextlib.suppress(httpx.TransportError):
            reply = httpx.post(
                self._url, content=body, headers=headers, timeout=120, trust_env=False
            )
            return str(reply.status_code)
        return "closed"

    def sixty_behind_a_busy_model(self, send: Callable[[], str]) -> dict[str, int]:
        self._control.write_text("hang")
        with ThreadPoolExecutor(60) as pool:
            calls = [pool.submit(send) for _ in range(60)]
            time.sleep(8)
            self._control.unlink()
        return dict(Counter(call.result() for call in calls))


CASES = {
    "gRPC, 200 MB": lambda c: c.grpc(200 * MB)(),
    "gRPC, 200 MB, with a wrong key": lambda c: c.grpc(200 * MB, "wrong")(),
    "gRPC, gzip of 500 MB": lambda c: c.grpc(500 * MB, compression=grpc.Compression.Gzip)(),
    "gRPC, sixty of 8 MB": lambda c: c.sixty_behind_a_busy_model(c.grpc(8 * MB)),
    "HTTP, 200 MB": lambda c: c.http(c.body(200 * MB)),
    "HTTP, gzip of 500 MB": lambda c: c.http(gzip.compress(c.body(500 * MB), 1), "gzip"),
    "HTTP, sixty of 8 MB": lambda c: c.sixty_behind_a_busy_model(partial(c.http, c.body(8 * MB))),
    "HTTP, 8 million rows": lambda c: c.http(b'{"records":[' + b"1," * (8 * MB) + b"1]}"),
}


def peak_megabytes(processes: list[psutil.Process], reset: bool = False) -> float:
    """Return the sum of the processes' peak resident memory, as Linux has recorded it."""
    total = 0
    for process in processes:
        with contextlib.suppress(OSError, TypeError):
            if reset:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return total / MB


def main(data: Path, work: Path) -> None:
    folder = bundles.write(work / "busy", **faulty.parts(control := work / "busy-fault"))
    settings = {"MODEL": f"{faulty.__name__}:load", "API_KEY": KEY, "HANG_MS": "60000"}
    environment = {f"LAYA_PLUGINS_{name}": value for name, value in settings.items()}
    for platform in PlatformName:
        print(f"\nThe rise in memory on {platform}, with a new server for each case")
        for name, case in CASES.items():
            with (
                mock.patch.dict(os.environ, environment),
                serving(platform, folder) as (process, address, output),
            ):
                caller = Caller(platform, address, re.search(r"HTTP at (\S+)", output)[1], control)
                assert (caller.grpc(0)(), caller.http(caller.body(0))) == ("OK", "200")
                processes = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                before, outcome = peak_megabytes(processes, reset=True), case(caller)
                rise = peak_megabytes(processes) - before
                print(f"  {name:32}{rise:7,.0f} MB  {outcome}", flush=True)
                assert caller.grpc(0)() == "OK"


if __name__ == "__main__":
    run(main)
