"""The entry points to a service on the asyncio platforms, Ray Serve and BentoML."""

from collections.abc import AsyncIterable, Mapping
from typing import Any

from shared_core.api.decision import Decisions, keeps_errors
from shared_core.api.options import RequestOptions, reason_count
from shared_core.protocol import http
from shared_core.protocol.bundles import LocalBundles
from shared_core.protocol.http_request import HttpRequest, Reply
from shared_core.protocol.inference import InferenceHandler
from shared_core.serving.batcher import Batcher
from shared_core.serving.service import Service
from shared_core.stages.parse import forms


class Endpoint:
    """Accepts gRPC, HTTP and Python calls for one service, and feeds them to one batcher."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._submit = Batcher(service.settings).submit
        self._bundles = LocalBundles(service, self._submit)
        self.grpc = InferenceHandler(service, self._submit).answer

    async def http(
        self, method: str, path: str, headers: Mapping[str, str], body: AsyncIterable[bytes]
    ) -> Reply:
        """Answer one HTTP request. A `LayaError` is returned as an error reply."""
        return await http.reply(self._bundles, method, path, HttpRequest(headers, body))

    async def decide_many(
        self, records: Any, model: str | None, errors: str, reasons: int = 0
    ) -> Decisions:
        """Decide records from a Python caller, as `Runtime.decide_many` does."""
        options = RequestOptions(
            partial=keeps_errors(errors), reasons=reasons and reason_count(reasons)
        )
        rows = forms.rows(records)
        return await self._submit(self.service.admit(model, rows, {}, options))
