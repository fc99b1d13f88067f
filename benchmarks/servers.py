"""Starts each platform with a bundle and its baselines, and sends load to them."""

import asyncio
import contextlib
import dataclasses
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np

from laya_plugins.analysis.bench import load_generator
from laya_plugins.deploy.serve import bento, ray, triton
from laya_plugins.deploy.serve.plan import Command, Plan
from laya_plugins.deploy.serve.server import Server, launch
from shared_core.protocol import client_codec, open_inference

ROOT = Path(__file__).parents[1]


@dataclasses.dataclass
class Target:
    server: Server
    model: str
    application: str | None = None

    def requests(self, batches: list[list[dict]]) -> list[bytes]:
        return [client_codec.encode_request(self.model, batch, ["action"]) for batch in batches]

    @contextlib.asynccontextmanager
    async def connect(self):
        metadata = self.application and [("application", self.application)]
        async with grpc.aio.insecure_channel(self.server.address) as channel:
            infer = channel.unary_unary(f"/{open_inference.SERVICE}/ModelInfer")
            yield lambda request: infer(request, metadata=metadata, timeout=30)

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.server.processes())

    def closed_loop(
        self, requests: list[bytes], in_flight: int, seconds: float
    ) -> load_generator.LoadResult:
        return self._drive(requests, load_generator.run_closed_loop_async, in_flight, seconds)

    def open_loop(
        self, requests: list[bytes], rate: float, seconds: float
    ) -> load_generator.LoadResult:
        times = load_generator.arrivals(rate, seconds, 1, np.random.default_rng(0))
        return self._drive(requests, load_generator.run_open_loop_async, times)

    def _drive(self, requests: list[bytes], driver, *arguments) -> load_generator.LoadResult:
        async def send() -> load_generator.LoadResult:
            async with self.connect() as call:
                await call(requests[0])
                return await driver(
                    lambda number: call(requests[number % len(requests)]), *arguments
                )

        return asyncio.run(send())


def _ray(mode: str):
    def command(plan: Plan, folder: Path) -> Command:
        environment = ray.local_environment(folder) | {"PYTHONPATH": str(ROOT)}
        environment |= ray.tuned_environment(folder) if mode == "tuned" else {}
        options = map(str, [mode, plan.http_port, folder, *plan.bundles])
        arguments = [sys.executable, "-m", "benchmarks.peers.on_ray", *options]
        return Command(arguments, environment, (folder / "started").exists)

    return command


def _bento_no_op(plan: Plan, folder: Path) -> Command:
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    return bento.command(plan, folder, "benchmarks.peers.on_bento:NoOp")


def _triton_with_no_op(plan: Plan, folder: Path) -> Command:
    command, models = triton.command(plan, folder), folder / "models"
    (models / "no-op/1").mkdir(parents=True)
    config = (models / "table/config.pbtxt").read_text().replace('"table"', '"no-op"')
    (models / "no-op/config.pbtxt").write_text(config)
    shutil.copy(ROOT / "benchmarks/peers/on_triton.py", models / "no-op/1/model.py")
    return command


@contextlib.contextmanager
def start(platform: str, *bundles: Path) -> Iterator[dict[str, Target]]:
    """Start a platform and yield its targets by name. The first bundle must be named `table`."""
    plan = Plan.on_loopback(*bundles)
    if platform == "ray-default":
        with launch(_ray("default"), plan) as server:
            yield {"tutorial": Target(server, "table")}
    elif platform == "ray":
        with launch(_ray("tuned"), plan) as server:
            names = ("no-op", "laya", "tutorial", "handles")
            yield {name: Target(server, "table", name) for name in names}
    elif platform == "bento":
        with (
            launch(bento.command, plan) as laya,
            launch(_bento_no_op, Plan.on_loopback(*bundles)) as peer,
        ):
            yield {"no-op": Target(peer, "table"), "laya": Target(laya, "table")}
    else:
        with launch(_triton_with_no_op, plan) as server:
            yield {"no-op": Target(server, "no-op"), "laya": Target(server, "table")}
