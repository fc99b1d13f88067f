"""Loading the bundles that made a trace's decisions."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.toolkit.pipelines import Pipeline, SharedResources, build_pipeline
from shared_core.toolkit.traces import BUNDLES

MAX_LOADED = 8
_NO_LIMITS = {"max_text_chars": 2**40, "max_rules": 2**40, "max_condition_depth": 200}
"""The server already accepted these records and rules, so the audit must not reject them."""


class TraceBundles:
    """Finds bundles by digest, first among `bundle_paths` and then in the trace's archive."""

    def __init__(self, trace: Path, bundle_paths: Sequence[Path], settings: Settings) -> None:
        self._archive = (trace if trace.is_dir() else trace.parent) / BUNDLES
        self._settings = settings = msgspec.structs.replace(settings, **_NO_LIMITS)
        loaded = [
            (path, build_pipeline(path, SharedResources.offline(settings), for_audit=True))
            for path in bundle_paths
        ]
        self._supplied = {pipeline.bundle.digest: pipeline.dry_run() for _, pipeline in loaded}
        self.unused = {pipeline.bundle.digest: path for path, pipeline in loaded}
        self._loaded: dict[str, Pipeline] = {}
        self.problems: dict[str, str] = {}
        """For each digest whose bundle could not be loaded, the reason."""

    def get(self, digest: str) -> Pipeline | None:
        """Return the bundle with this digest, or `None` with the reason recorded in `problems`."""
        self.unused.pop(digest, None)
        if digest not in {*self._supplied, *self._loaded, *self.problems}:
            try:
                self._loaded[digest] = self._load_archived(digest)
            except BundleError as error:
                self.problems[digest] = f"bundle {digest[:12]}: {error.message}"
            if len(self._loaded) > MAX_LOADED:
                del self._loaded[next(iter(self._loaded))]
        return self._supplied.get(digest) or self._loaded.get(digest)

    def _load_archived(self, digest: str) -> Pipeline:
        if not re.fullmatch("[0-9a-f]{64}", digest) or not (self._archive / digest).is_dir():
            raise BundleError(
                f"it is not in {self._archive}; pass its folder as an argument after the trace"
            )
        pipeline = build_pipeline(
            self._archive / digest, SharedResources.offline(self._settings), for_audit=True
        )
        if pipeline.bundle.digest != digest:
            raise BundleError(
                "the archived copy has been modified: its contents no longer match the digest"
            )
        return pipeline.dry_run()
