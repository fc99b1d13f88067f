"""Every way in to a service on an asyncio platform. All of them share one batcher."""

from collections.abc import AsyncIterable, Mapping
from typing import Any

from shared_core.api.decision import Decisions, keeps_errors
from shared_core.api.options import RequestOptions
from shared_core.protocol import http
from shared_core.protocol.bodies import HttpRequest
from shared_core.protocol.inference import Inference
from shared_core.serving.batcher import Batcher
from shared_core.serving.service import Service
from shared_core.stages.parse import forms


class Endpoint:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._submit = Batcher(service.settings).submit
        self.grpc = Inference(service, self._submit).answer

    async def http(
        self, method: str, path: str, headers: Mapping[str, str], body: AsyncIterable[bytes]
    ) -> http.Reply:
        return await http.reply(
            self.service, self._submit, method, path, HttpRequest(headers, body)
        )

    async def decide_many(self, records: Any, model: str | None, errors: str) -> Decisions:
        rows, options = forms.rows(records), RequestOptions(partial=keeps_errors(errors))
        return await self._submit(self.service.admit(model, rows, {}, options))
