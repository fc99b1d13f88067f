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
    one_record,
    progress,
    reading,
)


def explain(
    bundle: Bundle,
    record: Annotated[
        str, typer.Argument(metavar="RECORD", help="A JSON object, or a file; - for stdin.")
    ],
    line: Line = None,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Say why a record gets its action, and what would change it."""
    import json

    from laya_plugins.offline import load
    from shared_core.toolkit.pipelines import explainer

    pipeline = load(bundle)
    batch = one_record(pipeline, record, line, reading(encoding, delimiter, decimal, date_order))
    explanation = explainer.explain(pipeline, batch)
    if pipeline.windows:
        progress("windows count this record alone; for a past decision, use `audit find --explain`")
    print(json.dumps(explanation.to_dict()) if as_json else explanation)
