"""Deciding a batch whose windows count earlier records' actions, which may be in the same batch."""

from collections.abc import Callable

from shared_core.stages.batch import Batch
from shared_core.stages.windows.stage import Windows


def decide_in_turns(windows: Windows, batch: Batch, decide: Callable[[Batch], None]) -> None:
    """Decide a counted batch, and count its actions. `decide` runs the stages after the windows.

    It takes one turn unless a key is repeated, and then one for each record of that key.
    """
    if len(turns := windows.turns(batch)) <= 1:
        decide(batch)
        windows.add_actions(batch)
        return
    batch.failures, batch.model_seconds = 0, 0.0
    for number, rows in enumerate(turns):
        part = batch.take(rows)
        if number:
            windows.read_actions(part)
        decide(part)
        windows.add_actions(part)
        batch.put(rows, part)
