"""Usage: python -m benchmarks.peers.on_ray default|tuned HTTP_PORT FOLDER BUNDLE..."""

import sys
from pathlib import Path

from ray import serve

from benchmarks.glue import Glue
from benchmarks.peers.messages import record_of, response_of
from laya_plugins.analysis.bench import load_generator
from ray_deployment import LayaDeployment, local
from ray_deployment.ingress import grpc_options
from shared_core.api.settings import Settings


@serve.deployment
class Tutorial:
    """The result of following Ray's batching tutorial: `@serve.batch` around the glue."""

    def __init__(self, bundle: str, tuned: bool) -> None:
        self.glue = Glue(Path(bundle))
        if tuned:
            self.handle_batch.set_max_batch_size(256)
            self.handle_batch.set_batch_wait_timeout_s(0)

    @serve.batch(max_batch_size=4)
    async def handle_batch(self, records: list[dict]) -> list[str]:
        return self.glue.decide_many(records)

    async def ModelInfer(self, request: bytes):  # noqa: N802
        return response_of(await self.handle_batch(record_of(request)))


@serve.deployment
class NoOp:
    def __init__(self) -> None:
        self.response = response_of("allow")

    async def ModelInfer(self, request: bytes):  # noqa: N802
        return self.response

    async def decide(self, record: dict) -> str:
        return "allow"


@serve.deployment
class Handles:
    """Calls a deployment through its handle for one second, and returns the calls per second."""

    def __init__(self, **handles) -> None:
        self.handles = handles

    async def ModelInfer(self, request: bytes):  # noqa: N802
        record = record_of(request)
        decide = self.handles[record.pop("whom")].decide
        tally = await load_generator.run_closed_loop_async(lambda _: decide.remote(record), 16, 1)
        return response_of(str(len(tally.latencies) / tally.seconds))


def main(mode: str, http_port: str, folder: str, *bundles: str) -> None:
    port = Settings.resolve().grpc_port
    local.start_ray(folder)
    if mode == "default":
        serve.start(http_options={"port": int(http_port)}, grpc_options=grpc_options(port))
        apps = {"tutorial": Tutorial.bind(bundles[0], tuned=False)}
    else:
        local.start_serve("127.0.0.1", int(http_port), port)
        apps = {
            "laya": local.tuned(LayaDeployment).bind(*bundles),
            "no-op": local.tuned(NoOp).bind(),
            "tutorial": local.tuned(Tutorial).bind(bundles[0], tuned=True),
            "handles": local.tuned(Handles).bind(
                no_op=local.tuned(NoOp).bind(), laya=local.tuned(LayaDeployment).bind(bundles[0])
            ),
        }
    local.run_until_stopped(apps, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
