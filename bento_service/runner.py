"""A bundle as a BentoML service that your own service calls through `bentoml.depends`."""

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


def make_runner(bundle: BundlePath, **settings: Any) -> "bentoml.Service[Any]":
    """Create a BentoML service that decides records with one bundle.

    Args:
        bundle: The bundle's folder. Each worker loads it when it starts.
        **settings: Any of the settings in `docs/settings.md`.

    Returns:
        A service for `bentoml.depends`. Its one API, `decide_many`, is batchable. It takes a list
        of records, and returns their decisions as dicts.

    Raises:
        BundleError: The manifest cannot be read, or a setting is invalid.
    """
    resolved = Settings.resolve(**settings)
    folder, path = Folder(bundle), Path(bundle).expanduser().absolute()

    class Runner:
        def __init__(self) -> None:
            self._endpoint = Endpoint(workers.load([path], resolved))
            workers.attach(self._endpoint.service)

        @bentoml.on_shutdown
        def close(self) -> None:
            self._endpoint.service.close()

        @bentoml.on_startup
        def never_wait_for_a_batch(self) -> None:
            # BentoML delays each request by the time that recent requests spent queued, so after a
            # burst a single request waits needlessly. No option turns that off. Patching the class
            # is safe because this worker runs only the runner.
            Optimizer.wait = property(lambda _: 0.0, lambda *_: None)  # type: ignore[assignment]

        @bentoml.api(batchable=True, max_batch_size=resolved.max_records)
        async def decide_many(self, records: list[Any]) -> list[dict[str, Any]]:
            """Decide records. A record that fails gets an `error` in its result.

            Raising would fail the requests of every caller in BentoML's batch.
            """
            decisions = await self._endpoint.decide_many(records, None, "keep")
            return _as_dicts(decisions)

    return bentoml.service(
        name=service_name(read_manifest(folder).name) + "_runner",
        workers=resolved.replicas,
        logging={"access": {"enabled": False}},
        # By default the caller's client renews its HTTP session, which loses the calls in flight.
        runner_connection={"max_requests": 10**12, "max_age": 1e12},
    )(Runner)


def _as_dicts(decisions: Decisions) -> list[dict[str, Any]]:
    """Convert to dicts. Errors omit the row, because the batch mixes several callers' records."""
    answers = [decision.to_dict() for decision in decisions]
    for row, error in decisions._errors().items():
        answers[row]["error"] = str(at_place(error, None))
    return answers
