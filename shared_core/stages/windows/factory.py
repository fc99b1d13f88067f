"""Building a bundle's windows stage."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shared_core.bundle.features import Category, Windowed
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.parse import vocabulary
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.strings import CategoryField
from shared_core.stages.rules.compiler import Compiler
from shared_core.stages.rules.lists import Lists
from shared_core.stages.rules.spans import Span, WindowSlots
from shared_core.stages.windows.groups import ACTION, check_feature, readers_for
from shared_core.stages.windows.stage import Windows
from shared_core.stages.windows.store import Store


class _ActionField(CategoryField):
    """A record's final action, as a category that a window's `when` can read."""

    def __init__(self, actions: Sequence[str], slot: int) -> None:
        feature = Category(name=ACTION, values=tuple(actions))
        super().__init__(feature, actions, vocabulary.shared_code, -1, slot)

    def strings_in(self, batch: Batch, rows: Rows | None = None) -> list[str]:
        return self.texts[batch.values[:, self.slot].astype(np.intp)].tolist()  # type: ignore[no-any-return]


def open_windows(
    bundle_name: str,
    features: Sequence[Windowed],
    spans: Sequence[Span],
    fields: Sequence[Field],
    actions: Sequence[str],
    lists: Lists,
    store: Store,
    max_skew: float,
    max_condition_depth: int,
) -> Windows | None:
    """Check every windowed feature, and return the stage that computes `spans`, if there are any.

    A record's time may differ from the clock by `max_skew` seconds, so two records' times may
    differ by twice that. Events are retained that much longer.

    Raises:
        BundleError: A feature does not fit the record's fields.
    """
    slots = WindowSlots.after(spans) if spans else None
    by_name = {field.name: field for field in fields if not field.is_window}
    action = [_ActionField(actions, slots.action if slots else 0)] if features and actions else []
    new_compiler = partial(Compiler, [*action, *by_name.values()], lists, max_condition_depth, ())
    sources = {feature.name: check_feature(feature, by_name, new_compiler) for feature in features}
    if not slots:
        return None
    return Windows(readers_for(spans, sources, bundle_name, 2 * max_skew), fields, slots, store)
