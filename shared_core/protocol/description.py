"""A served bundle as plain data: what it is, what it takes, and how it is doing."""

import datetime
import os
import socket
from pathlib import PurePosixPath
from typing import Any

import msgspec

from shared_core.bundle.folder import MANIFEST
from shared_core.pipeline.pipeline import Pipeline
from shared_core.protocol import schemas
from shared_core.runtime.runtime import Runtime


class Identity(msgspec.Struct, frozen=True):
    """Enough to list a bundle, and to find the one that answers a question."""

    name: str
    version: str
    release_date: str
    question: str | None
    """The text of the question that it was packed with."""
    checkpoint: str | None


class Description(msgspec.Struct, frozen=True):
    identity: Identity
    schemas: dict[str, schemas.Schema]
    """Has the keys "record" and "decision"."""
    status: dict[str, Any]

    @property
    def properties(self) -> dict[str, str]:
        """The schemas as JSON text, as the protocol's metadata holds them."""
        return {f"{k}_schema": msgspec.json.encode(v).decode() for k, v in self.schemas.items()}


def identify(pipeline: Pipeline) -> Identity:
    manifest, question = pipeline.manifest, pipeline.bundle.question
    try:
        date = datetime.date.fromtimestamp((pipeline.bundle.root / MANIFEST).stat().st_mtime)
    except OSError:  # the bundle was moved after it was loaded
        date = datetime.date.today()
    checkpoint = PurePosixPath(str(manifest.model.path)).name if question else None
    text = question.text if question else None
    return Identity(manifest.name, manifest.version, date.isoformat(), text, checkpoint)


def describe(runtime: Runtime) -> Description:
    pipeline, registry = runtime._current(), runtime._registry
    manifest = pipeline.manifest
    record = schemas.record_schema(list(pipeline.fields), runtime._settings.max_text_chars)
    status = {
        "name": manifest.name,
        "version": manifest.version,
        "digest": pipeline.bundle.digest,
        "replica": f"{socket.gethostname()}:{os.getpid()}",
        "rung": pipeline.ladder.stats()["rung"],
        "rungs": dict(pipeline.ladder.status),
        "cache": {"mode": manifest.cache.mode} | pipeline.cache.stats(),
        **registry.stats(),
        "redis": registry.redis_state(),
        "last_refused_reload": registry.last_refusal,
    }
    both = {"record": record, "decision": schemas.decision_schema(manifest)}
    return Description(identify(pipeline), both, status)
