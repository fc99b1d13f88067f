"""Like `ray_graph.py`, but the runtime is inside the ingress, which saves a network hop."""

from typing import Any

from enrichment import enrich
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from laya_plugins import InvalidInput, Runtime
from ray_deployment import GrpcIngress


@serve.deployment(max_ongoing_requests=256, ray_actor_options={"num_cpus": 0})
class Enricher(GrpcIngress):
    def __init__(self, bundle: str) -> None:
        self.runtime = Runtime.load(bundle)
        super().__init__(self.runtime)

    async def prepare(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [enrich(record) for record in records]

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            return JSONResponse(self.runtime.decide(enrich(await request.json())).to_dict())
        except InvalidInput as error:
            return JSONResponse({"error": str(error)}, 422)


def app(args: dict[str, str]) -> serve.Application:
    return Enricher.bind(args["bundle"])
