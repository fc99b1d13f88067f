"""A Ray Serve graph: your ingress enriches each record, and a second deployment decides it."""

from typing import Any

from enrichment import enrich
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import JSONResponse

from laya_plugins import InvalidInput
from ray_deployment import GrpcIngress, LayaDeployment


@serve.deployment(max_ongoing_requests=256, ray_actor_options={"num_cpus": 0})
class Enricher(GrpcIngress):
    def __init__(self, laya: DeploymentHandle) -> None:
        super().__init__(laya)  # gives this ingress the gRPC methods that `Client` calls
        self.laya = laya

    async def prepare(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [enrich(record) for record in records]

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            decision = await self.laya.decide.remote(enrich(await request.json()))
        except InvalidInput as error:  # Ray wraps the error; the original is in `cause`
            return JSONResponse({"error": str(error.cause)}, 422)
        return JSONResponse(decision.to_dict())


def app(args: dict[str, str]) -> serve.Application:
    return Enricher.bind(LayaDeployment.bind(args["bundle"]))
