"""Loading a bundle for a tool, whose decisions are nobody's answers."""

from typing import Any

from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import BundlePath
from shared_core.toolkit.pipelines import Pipeline, SharedResources, build_pipeline


def load(bundle: BundlePath, **settings: Any) -> Pipeline:
    """With no cache, so that each answer is the model's own."""
    return build_pipeline(
        bundle, SharedResources.offline(Settings.resolve(**settings))
    ).without_cache()
