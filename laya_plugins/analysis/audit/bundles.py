"""The bundles that a trace names: those given, and those archived beside it."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.toolkit.pipelines import Pipeline, SharedResources, build_pipeline
from shared_core.toolkit.traces import BUNDLES

MOST_LOADED = 8
_NO_LIMITS = {"max_text_chars": 2**40, "max_rules": 2**40, "max_condition_depth": 200}
"""Whatever the server's were, it took these records and rules."""


class Bundles:
    def __init__(self, trace: Path, given: Sequence[Path], settings: Settings) -> None:
        self._archive = (trace if trace.is_dir() else trace.parent) / BUNDLES
        self._settings = settings = msgspec.structs.replace(settings, **_NO_LIMITS)
        loaded = [
            (path, build_pipeline(path, SharedResources.offline(settings), for_audit=True))
            for path in given
        ]
        self._given = {pipeline.bundle.digest: pipeline.dry_run() for _, pipeline in loaded}
        self.unused = {pipeline.bundle.digest: path for path, pipeline in loaded}
        self._loaded: dict[str, Pipeline] = {}
        self.problems: dict[str, str] = {}
        """Why a digest has no bundle."""

    def get(self, digest: str) -> Pipeline | None:
        self.unused.pop(digest, None)
        if digest not in {*self._given, *self._loaded, *self.problems}:
            try:
                self._loaded[digest] = self._archived(digest)
            except BundleError as error:
                self.problems[digest] = f"bundle {digest[:12]}: {error.message}"
            if len(self._loaded) > MOST_LOADED:
                del self._loaded[next(iter(self._loaded))]
        return self._given.get(digest) or self._loaded.get(digest)

    def _archived(self, digest: str) -> Pipeline:
        if not re.fullmatch("[0-9a-f]{64}", digest) or not (self._archive / digest).is_dir():
            raise BundleError(f"it is not in {self._archive}; name its folder after the trace")
        pipeline = build_pipeline(
            self._archive / digest, SharedResources.offline(self._settings), for_audit=True
        )
        if pipeline.bundle.digest != digest:
            raise BundleError("what is archived under that digest has another: it has been changed")
        return pipeline.dry_run()
