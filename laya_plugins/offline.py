"""Loading a bundle for offline tools, which inspect its decisions but do not serve them."""

from typing import Any

from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import BundlePath
from shared_core.toolkit.models import gpus
from shared_core.toolkit.pipelines import Pipeline, SharedResources, build_pipeline


def load(bundle: BundlePath, **settings: Any) -> Pipeline:
    """Load a bundle with its cache off, so that all scores come from the model.

    `settings` override those in the environment. Raises `BundleError` if the bundle is invalid.
    """
    return build_pipeline(
        bundle, SharedResources.offline(Settings.resolve(**settings))
    ).without_cache()


def load_on_cpu(bundle: BundlePath, **settings: Any) -> Pipeline:
    """As `load`, for a tool whose result must not depend on whether this machine has a GPU."""
    resources = SharedResources.offline(gpus.without_gpu(Settings.resolve(**settings)))
    return build_pipeline(bundle, resources).without_cache()
