"""What the `/v1` routes need of a server's bundles, which may be in another process."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from shared_core.api.decision import Decisions
from shared_core.api.options import Caller, RequestOptions
from shared_core.pipeline.request import Request
from shared_core.protocol import reports
from shared_core.protocol.description import Description, Identity, describe, identify
from shared_core.protocol.question_answer import Answer
from shared_core.serving.limits import RequestLimits
from shared_core.serving.service import Service

Submit = Callable[[Request], Awaitable[Decisions]]


class Call(NamedTuple):
    """The records of one HTTP request, with its size in bytes and who sent it."""

    records: list[Any]
    size: int
    caller: Caller


class Bundles(Protocol):
    """Each method raises a `LayaError` that is fit for the caller."""

    @property
    def limits(self) -> RequestLimits: ...

    async def identities(self) -> list[Identity]: ...

    async def descriptions(self) -> list[Description]: ...

    async def decide(self, model: str | None, call: Call, options: RequestOptions) -> list[Any]:
        """Return each record's decision, as anything that encodes to its JSON."""

    async def answer(self, models: Sequence[str], call: Call) -> list[Answer]:
        """Return each bundle's answer for each record. An error's row is an index into these."""


class LocalBundles(NamedTuple):
    """The `Bundles` of this process."""

    service: Service
    submit: Submit

    @property
    def limits(self) -> RequestLimits:
        return self.service

    async def identities(self) -> list[Identity]:
        return [identify(self.service.pipeline(name)) for name in self.service.names]

    async def descriptions(self) -> list[Description]:
        return [describe(self.service.runtime(name)) for name in self.service.names]

    async def decide(self, model: str | None, call: Call, options: RequestOptions) -> list[Any]:
        return await self._run(self.service.admit(model, call.records, {}, options), call)

    async def answer(self, models: Sequence[str], call: Call) -> list[Answer]:
        reports.ask_for_answers(request := self.service.admit_to_each(models, call.records))
        return cast(list[Answer], await self._run(request, call))

    async def _run(self, request: Request, call: Call) -> list[Any]:
        request.size, request.caller = call.size, call.caller
        return list(await self.submit(request))
