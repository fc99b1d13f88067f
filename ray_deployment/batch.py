"""Decides a Ray Data data set."""

from typing import Any

from ray_deployment.bundle_transfer import UnpackedBundles, for_transfer
from ray_deployment.deployment import limit_to_assigned_gpus
from shared_core.api.errors import BundleError, InvalidInput
from shared_core.bundle.folder import BundlePath


def batch_predictor(bundle: BundlePath, **settings: Any) -> type:
    """Make the class that `Dataset.map_batches` needs to decide records with a bundle.

    Each batch gains the columns `decision_action`, `decision_error` and so on. An invalid record
    gets an error and no action, and does not fail the job.

    Args:
        bundle: The bundle's folder, which is sent to the other nodes, or the URI of a zipped one.
        **settings: Any of `docs/settings.md`. `threads` is 1 by default, as Ray gives an actor one
            CPU.

    Returns:
        A class whose instances take a batch, and return it as an Arrow table. Making one raises
        `BundleError` if the bundle cannot be loaded, or if it has windowed features.

    Example:
        records = ray.data.read_parquet("payments/")
        decided = records.map_batches(batch_predictor("payments"), batch_format="pyarrow")
    """
    source = for_transfer(str(bundle), is_watched=False)

    class LayaPredictor(_Predictor):
        def __init__(self) -> None:
            super().__init__(source, {"threads": 1} | settings)

    return LayaPredictor


class _Predictor:
    def __init__(self, bundle: Any, settings: dict[str, Any]) -> None:
        from shared_core.runtime.runtime import Runtime  # slow, and only actors need it

        self._unpacked = UnpackedBundles()
        self._runtime = Runtime.load(
            self._unpacked.folder(bundle), **limit_to_assigned_gpus(settings)
        )
        if self._runtime._current().windows:
            raise BundleError(
                f"{self._runtime.name} has windowed features, and Ray Data gives its actors the "
                "records in no fixed order; use `laya-plugins decide`, which sorts them by time"
            )

    def __call__(self, batch: Any) -> Any:
        import pyarrow

        from shared_core.protocol.arrow import to_arrow

        if isinstance(batch, dict):  # Ray's default form, in which a vector is a 2-D array
            batch = {n: list(column) if column.ndim > 1 else column for n, column in batch.items()}
        table = pyarrow.table(batch)
        decisions = self._runtime.decide_many(table, "keep")
        for name, column in to_arrow(decisions, self._runtime._current().manifest.model).items():
            if name in table.column_names:
                raise InvalidInput(f"the data already has a column {name!r}; rename or drop it")
            table = table.append_column(name, column)
        return table
