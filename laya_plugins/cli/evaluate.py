"""`laya-plugins evaluate`."""

from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import (
    Bundle,
    DateOrder,
    Decimal,
    Delimiter,
    Encoding,
    File,
    Json,
    progress,
    read_options,
)


def evaluate(
    bundle: Bundle,
    file: File,
    label: Annotated[str, typer.Option(help="The column with the correct answers.")],
    target_error: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="Suggest a gate that keeps the error rate on unreviewed records within this.",
        ),
    ] = None,
    review_share: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="Instead, suggest a gate that sends up to this share of records to review.  "
            "[default: 0.05]",
        ),
    ] = None,
    positive: Annotated[
        str | None,
        typer.Option(
            help="The class that the gate should catch, such as fraud.  [default: the rarest]"
        ),
    ] = None,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Measure accuracy on labelled records, and suggest a gate."""
    from laya_plugins.analysis import evaluate
    from laya_plugins.io.chunks import rows_for
    from laya_plugins.offline import load

    if target_error is not None and review_share is not None:
        raise typer.BadParameter("give either --target-error or --review-share, not both")
    pipeline = load(bundle)
    model = pipeline.manifest.model
    is_number = model.kind == "scores" and evaluate.label_size(model.classes) == 1
    label_type = "number" if is_number else "text"
    rows = rows_for(
        pipeline, file, read_options(encoding, delimiter, decimal, date_order), {label: label_type}
    )
    results = evaluate.decide_labelled(pipeline, rows, label)
    for problem in results.skipped[:20]:
        progress(f"skipped {problem}")
    if model.kind == "classes":
        report = evaluate.for_classes(results, model, positive, target_error, review_share)
    elif model.kind == "labels":
        report = evaluate.for_labels(results, model.classes, model.label_thresholds)
    else:
        report = evaluate.for_scores(results, model.classes)
    tables.show(
        {"records": len(results.truths), "skipped": len(results.skipped), **report}, as_json
    )
