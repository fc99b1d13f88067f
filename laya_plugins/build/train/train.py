"""`train`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from laya_plugins.analysis.reports.page import Page
from laya_plugins.build.train.config import Head, TrainingConfig, chosen
from laya_plugins.deploy.export.files import new_folder
from laya_plugins.errors import UsageError
from shared_core.api.extras import require

Place = str | os.PathLike[str]


def train(
    data: Any = None,
    *,
    out: Place,
    label: str | None = None,
    preferences: Any = None,
    from_bundle: Place | None = None,
    name: str | None = None,
    version: str | None = None,
    drop: Sequence[str] = (),
    head: Head | None = None,
    width: int | None = None,
    num_experts: int | None = None,
    router_top_k: int | None = None,
    num_iterations: int | None = None,
    class_weights: str | Mapping[Any, float] | None = None,
    epochs: int | None = None,
    validation_share: float | None = None,
    review_share: float | None = None,
    anchor: float | None = None,
    seed: int | None = None,
    report: Place | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a model, write its bundle to `out`, and return how it does on its validation rows.

    `data` has a column `label`, and `preferences` the columns `better` and `worse`; each is a
    DataFrame, records or a file. `docs/train.md` describes the rest.
    """
    require("train", "torch", "pandas", "sklearn", "skl2onnx")
    from laya_plugins.analysis.reports import train as view
    from laya_plugins.build.pack import repack
    from laya_plugins.build.train import optimizer, results
    from laya_plugins.build.train.trainer import Trainer

    if (data is None) != (label is None):
        raise UsageError("labelled records and the name of their label go together; give both")
    if from_bundle and (drop or head or width or num_experts):
        raise UsageError("a bundle's columns, head, width and experts are settled; leave them out")
    shares = {"validation_share": validation_share, "review_share": review_share}
    course = chosen(TrainingConfig(), epochs=epochs, anchor=anchor, seed=seed, **shares)
    routing = {"router_top_k": router_top_k, "num_iterations": num_iterations}
    if report and (Path(report).is_dir() or not Path(report).parent.is_dir()):
        raise UsageError(f"cannot write {report}; name a new file in a folder that exists")
    if overwrite and not from_bundle:
        repack.check_no_rule_is_lost(Path(out), f"to go on from it, add --from {out}", 1)
    page = Page(f"Training {name or Path(out).resolve().name}") if report else None
    with (
        new_folder(Path(out), replace_bundle=overwrite) as draft,
        optimizer.repeatable(course.seed),
    ):
        school = Trainer(draft, course, data, label, preferences)
        if from_bundle:
            school.resume(Path(from_bundle), name, version, **routing)
        else:
            shape = {"head": head, "width": width, "num_experts": num_experts, **routing}
            dropped = [drop] if isinstance(drop, str) else drop
            school.begin(name or Path(out).resolve().name, version or "v1", dropped, **shape)
        school.learn_and_tune(class_weights)
        school.finish()
        summary = results.summary(school)
    if page and report:
        view.write(page, summary, Path(report))
    return summary
