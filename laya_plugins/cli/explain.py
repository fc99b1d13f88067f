"""`laya-plugins explain`."""

from typing import Annotated

import typer

from laya_plugins.cli.options import (
    Bundle,
    DateOrder,
    Decimal,
    Delimiter,
    Encoding,
    Json,
    Line,
    parse_one_record,
    progress,
    read_options,
)


def explain(
    bundle: Bundle,
    record: Annotated[
        str,
        typer.Argument(
            metavar="RECORD",
            help="The record as a JSON object, or a file of records. Use - for stdin.",
        ),
    ],
    line: Line = None,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Explain a record's decision, and what would change it."""
    import json

    from laya_plugins.offline import load
    from shared_core.toolkit.pipelines import explainer

    pipeline = load(bundle)
    batch = parse_one_record(
        pipeline, record, line, read_options(encoding, delimiter, decimal, date_order)
    )
    explanation = explainer.explain(pipeline, batch)
    if pipeline.windows:
        progress(
            "the windows count only this record; to explain a past decision with its real counts, "
            "use `audit find --explain`"
        )
    if pipeline.live:
        progress("live lists have only their files' entries here; `lists show` has the others")
    print(json.dumps(explanation.to_dict()) if as_json else explanation)
