"""A bundle as a service to put behind your own, with `bentoml.depends`."""

from pathlib import Path
from typing import Any

import bentoml
from bentoml._internal.marshal.dispatcher import Optimizer

from bento_service import workers
from bento_service.names import service_name
from shared_core.api.decision import Decisions
from shared_core.api.errors import at_place
from shared_core.api.settings import Settings
from shared_core.bundle.folder import BundlePath, Folder
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service


def make_runner(bundle: BundlePath, **settings: Any) -> "bentoml.Service[Any]":
    """A service with one batchable API, `decide_many`, from records to decisions as dicts."""
    resolved = Settings.resolve(**settings)
    folder, path = Folder(bundle), Path(bundle).expanduser().absolute()

    class Runner:
        def __init__(self) -> None:
            self._endpoint = Endpoint(Service.load([path], resolved))
            workers.join(self._endpoint.service)

        @bentoml.on_shutdown
        def close(self) -> None:
            self._endpoint.service.close()

        @bentoml.on_startup
        def never_wait_for_a_batch(self) -> None:
            # BentoML holds each request for as long as recent ones queued, so after a burst a lone
            # one waits for nothing, and no option turns that off. This worker runs only the runner.
            Optimizer.wait = property(lambda _: 0.0, lambda *_: None)  # type: ignore[assignment]

        @bentoml.api(batchable=True, max_batch_size=resolved.max_records)
        async def decide_many(self, records: list[Any]) -> list[dict[str, Any]]:
            """As `Runtime.decide_many` with `errors="keep"`: a raise would reach every caller."""
            decisions = await self._endpoint.decide_many(records, None, "keep")
            return _as_dicts(decisions)

    return bentoml.service(
        name=service_name(read_manifest(folder).name) + "_runner",
        workers=resolved.replicas,
        logging={"access": {"enabled": False}},
        # By default the caller's client renews its session with calls in flight, and loses them.
        runner_connection={"max_requests": 10**12, "max_age": 1e12},
    )(Runner)


def _as_dicts(decisions: Decisions) -> list[dict[str, Any]]:
    """Errors name no row, because BentoML has joined several callers' records into one list."""
    answers = [decision.to_dict() for decision in decisions]
    for row, error in decisions._errors().items():
        answers[row]["error"] = str(at_place(error, None))
    return answers
