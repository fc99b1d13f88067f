"""Teaching a bundle's student on unlabelled records, so that a new replica starts warm."""

import collections
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from laya_plugins import offline
from laya_plugins.errors import UsageError
from laya_plugins.io.chunks import records_of, rows_for
from laya_plugins.io.options import ReadOptions
from shared_core.api.errors import BundleError
from shared_core.toolkit.bundles import MANIFEST, Folder
from shared_core.toolkit.pipelines import Pipeline, run_stages
from shared_core.toolkit.students import MAX_EXAMPLES, Student, examples_of, write_student
from shared_core.toolkit.traces import sensitive_names

log = logging.getLogger("laya_plugins")

FILE = "student.npz"
CHUNK_ROWS = 256
FEW_EXAMPLES = 1000


def teach(bundle: Path, data: Any, reading: ReadOptions, **settings: Any) -> None:
    """Have the bundle's model score `data`, store that for its student, and turn the student on.

    Raises:
        UsageError: The bundle can have no student, or `data` has no record that the model scores.
    """
    manifest: Any = tomlkit.parse(Folder(bundle).text(MANIFEST))
    manifest.setdefault("cache", tomlkit.table())["mode"] = "learned"
    (bundle / MANIFEST).write_text(tomlkit.dumps(manifest), encoding="utf-8")
    try:
        pipeline = offline.load_on_cpu(bundle, **settings)
    except BundleError as error:
        raise UsageError(f"this bundle cannot be taught: {error.message}") from None
    inputs = {feature.name for feature in pipeline.manifest.model_features}
    if sensitive := inputs & sensitive_names(pipeline.manifest):
        raise UsageError(
            f"a student would store the words of {min(sensitive)!r}, which is sensitive; "
            "leave out --teach, and let each replica learn from its traffic"
        )

    spec = pipeline.cache_spec
    student, hasher = Student(spec.student_key, spec.model, MAX_EXAMPLES, seed=0), spec.hasher()
    invalid: list[str] = []
    for records in _latest_chunks(pipeline, data, reading):
        run_stages(pipeline, batch := pipeline.parser.many(records))
        invalid += [problem.text for problem in batch.problems.values()]
        if len(rows := np.array(batch.rows_to_score)):
            student.learn(examples_of(student, batch, rows, hasher(batch, rows)))
    if not student.count:
        cause = f" ({invalid[0]})" if invalid else ""
        raise UsageError(
            f"--teach has no record that the model reads whole{cause}; give a sample of traffic"
        )
    if student.count < FEW_EXAMPLES:
        log.warning(
            "--teach has only %d usable records, so expect few learned hits until the cache has "
            "seen some thousands of requests",
            student.count,
        )
    if invalid:
        log.warning("--teach skipped %d invalid records; the first: %s", len(invalid), invalid[0])
    write_student(bundle / FILE, student)
    manifest["cache"]["student"] = FILE
    (bundle / MANIFEST).write_text(tomlkit.dumps(manifest), encoding="utf-8")


def _latest_chunks(pipeline: Pipeline, data: Any, reading: ReadOptions) -> Iterator[Any]:
    """Yield the last records of a file, a DataFrame or a list, as many as a student can keep."""
    if isinstance(data, str | os.PathLike):
        rows = rows_for(pipeline, Path(data), reading)
        data = records_of(collections.deque(rows, MAX_EXAMPLES))
    data = data[-MAX_EXAMPLES:]
    texts = [f.name for f in pipeline.fields if f.in_model and f.type == "text"]
    if texts and len(data) and not hasattr(data, "columns") and isinstance(next(iter(data)), str):
        data = [{texts[0]: text} for text in data]
    for start in range(0, len(data), CHUNK_ROWS):
        yield data[start : start + CHUNK_ROWS]
