"""A no-op baseline: our gRPC server and BentoML worker, returning a fixed response."""

import bentoml

from benchmarks.peers.messages import response_of
from bento_service import LayaService

RESPONSE = response_of("allow").SerializeToString()


async def answer(method: str, payload: bytes, api_key: str | None, headers: object) -> bytes:
    return RESPONSE


@bentoml.service(**LayaService.config)
class NoOp(LayaService.inner):
    def __init__(self) -> None:
        super().__init__()
        self._endpoint.grpc = answer
