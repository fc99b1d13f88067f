"""Which parts of a record are compared when the cache looks beyond exact hits."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import MANIFEST
from shared_core.bundle.manifest import Manifest
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.vocabulary import normal

_MASKED = "\ufffc"

StringReader = Callable[[Batch, Rows], list[str]]


class TextReader:
    """Reads a text feature in the form that is compared. Whatever its `masks` match is ignored."""

    def __init__(self, read: StringReader, masks: Sequence[str] = ()) -> None:
        self.read, self._masks = read, [re.compile(mask) for mask in masks]

    @classmethod
    def of(cls, field: Field) -> "TextReader":
        return cls(field.strings_in, field.feature.mask)

    def normalise(self, text: str) -> str:
        text = normal(text)
        for mask in self._masks:
            text = mask.sub(_MASKED, text)
        return " ".join(text.casefold().split())


class ComparedFields(NamedTuple):
    """A bundle's features, by how they are compared."""

    exact: list[Field]
    texts: list[Field]
    tabular: list[Field]

    @classmethod
    def of(
        cls, manifest: Manifest, fields: Sequence[Field], has_gate_actions: bool
    ) -> "ComparedFields":
        """Raises `BundleError` if the bundle can have no similar or learned hits."""
        if not (manifest.model.output_actions or has_gate_actions):
            raise cache_error(
                "similar and learned hits are checked by comparing actions, but this model's "
                "scores lead to none; add `bands` to [model]"
            )
        exact = [field for field in fields if field.feature.match == "exact"]
        if not (fuzzy := [field for field in fields if field.in_model and field not in exact]):
            raise cache_error(
                'every feature of the model has `match = "exact"`; set mode = "exact"'
            )
        texts = [field for field in fuzzy if field.type == "text"]
        return cls(exact, texts, [field for field in fuzzy if field.type != "text"])

    @property
    def exact_readers(self) -> list[StringReader]:
        """For each exact feature that is a string, a reader of its comparison key."""

        def reader(field: Field) -> StringReader:
            return lambda batch, rows: [t and field.key(t) for t in field.strings_in(batch, rows)]

        return [reader(field) for field in self.exact if not field.numeric]

    @property
    def exact_slots(self) -> list[int]:
        """The columns of `Batch.values` that hold the other exact features."""
        return [slot for field in self.exact if field.numeric for slot in slots_of(field)]


def slots_of(field: Field) -> range:
    return range(field.slot, field.slot + field.width)


def cache_error(message: str) -> BundleError:
    return BundleError(f"{MANIFEST}: cache: {message}")
