"""A student's examples as a file, in a bundle or beside a snapshot. It contains no pickles."""

from pathlib import Path

import numpy as np

from shared_core.api.rungs import RUNG_CODES
from shared_core.stages.cache.learned.feature_kernels import MAX_FEATURES, RECORD
from shared_core.stages.cache.learned.student import Examples, Student
from shared_core.system import archives

FORMAT = 1


def write(path: Path, student: Student, scope: str = "") -> None:
    """Replace `path` with a student's examples. `read` needs the same `scope`. Raises `OSError`."""
    archives.write(path, format=FORMAT, key=student.key + scope, **student.examples()._asdict())


def read(path: Path, student: Student, scope: str = "") -> Examples:
    """Return the examples in a file, if they suit `student`. Raises `archives.UNREADABLE`."""
    with archives.read(path, FORMAT) as archive:
        if archive["key"].item() != student.key + scope:
            raise ValueError("it was made for another model, version or set of features")
        examples = Examples(*(archive[name] for name in Examples._fields))
    count, outputs = len(examples.records), student.weights.shape[1]
    if [(part.dtype, part.shape) for part in examples] != [
        (RECORD, (count,)),
        (np.uint32, (examples.features.size,)),
        (np.float32, (count, outputs)),
        (np.int64, (count,)),
        (np.bool_, (count,)),
    ]:
        raise ValueError("its arrays have inconsistent shapes")
    starts, counts, scales = (examples.records[name] for name in ("start", "count", "scale"))
    if not (
        ((starts >= 0) & (counts >= 0) & (counts <= MAX_FEATURES)).all()
        and (starts <= examples.features.size - counts).all()
        and ((scales >= 0) & (scales <= 1)).all()
        and np.isfinite(examples.targets).all()
        and np.isin(examples.rungs[counts > 0], list(RUNG_CODES.values())).all()
    ):
        raise ValueError("it contains values that are out of range")
    return examples
