"""Turning records into the student's features."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.cache.inputs import ComparedFields, StringReader, TextReader, slots_of
from shared_core.stages.cache.learned import feature_kernels as kernels
from shared_core.stages.cache.polarity import polarity

_END = chr(kernels.SEPARATOR)


class HashedRecords(NamedTuple):
    """Records as the student sees them. Each says which of `features` are its own."""

    records: kernels.RecordArray
    features: kernels.Hashes


class FeatureHasher:
    """Hashes a batch's texts, and the numbers and categories in the given columns of its values.

    Records that differ in an exact string or column have no feature in common.
    """

    def __init__(
        self,
        texts: Sequence[TextReader],
        number_slots: Sequence[int] = (),
        category_slots: Sequence[int] = (),
        exact_slots: Sequence[int] = (),
        exact_readers: Sequence[StringReader] = (),
    ) -> None:
        self._texts, self._exact_readers = texts, exact_readers
        numbers, categories, exact = (
            np.array(slots, np.int64) for slots in (number_slots, category_slots, exact_slots)
        )
        self._extract = partial(kernels.extract, numbers, categories, exact, len(texts))

    @classmethod
    def of(cls, compared: ComparedFields) -> "FeatureHasher":
        numbers = [field for field in compared.tabular if field.type != "category"]
        return cls(
            list(map(TextReader.of, compared.texts)),
            [slot for field in numbers for slot in slots_of(field)],
            [field.slot for field in compared.tabular if field.type == "category"],
            compared.exact_slots,
            compared.exact_readers,
        )

    def __call__(self, batch: Batch, rows: Rows) -> HashedRecords:
        records, strings = np.empty(len(rows), kernels.RECORD), []
        columns = [reader.read(batch, rows) for reader in self._texts]
        keys = [read(batch, rows) for read in self._exact_readers]
        lengths, antonym_bits = records["length"], records["antonym_bits"]
        for index in range(len(rows)):
            texts, markers, length, bits = "", "", 0, 0
            for reader, column in zip(self._texts, columns, strict=True):
                text = reader.normalise(column[index])
                required, text_bits = polarity(text)
                markers += required and required.replace("not ", "not_") + " "
                texts += f" {text} {_END}"
                length, bits = length + len(column[index]), bits | text_bits
            lengths[index], antonym_bits[index] = length, bits
            group = ascii([column[index] for column in keys]) if keys else ""
            strings.append(f"{group}{_END}{markers}{_END}{texts}")
        codes = np.frombuffer(bytearray("".join(strings), "utf-32-le", "surrogatepass"), np.uint32)
        room = 5 * len(codes) + len(rows) * (kernels.MAX_FIXED_FEATURES + 8 * batch.values.shape[1])
        features = np.empty(room, np.uint32)
        scratch = np.empty(2048, np.uint32), np.empty((17, kernels.SKETCH_WORDS), np.uint64)
        count = self._extract(codes, batch.values, rows, *scratch, records, features)
        return HashedRecords(records, features[:count])
