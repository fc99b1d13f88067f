"""`laya-plugins evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import (
    Bundle,
    DateOrder,
    Decimal,
    DefaultLabel,
    Delimiter,
    Encoding,
    IdColumn,
    Json,
    OutcomesFile,
    OutOfScope,
    check_report_path,
    open_outcomes,
    progress,
    read_options,
)
from laya_plugins.errors import UsageError
from shared_core.api.errors import printable


def evaluate(
    bundle: Bundle,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="A trace, or a file: CSV, TSV, JSON, JSON Lines or Parquet (- for stdin).",
        ),
    ],
    label: Annotated[str, typer.Option(help="The column with the correct answers.")],
    outcomes: OutcomesFile = None,
    id_column: IdColumn = None,
    default_label: DefaultLabel = None,
    costs: Annotated[
        Path | None, typer.Option(help="A TOML file of what each action costs, by true class.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(help="An older bundle to compare with, on the same records.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write the costs as an HTML page to this file.")
    ] = None,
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
            help="Instead, suggest thresholds that send up to this share to review.  "
            "[default: 0.05]",
        ),
    ] = None,
    positive: Annotated[
        str | None,
        typer.Option(
            help="The class that rules should catch, such as fraud.  [default: the rarest]"
        ),
    ] = None,
    out_of_scope: OutOfScope = None,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Measure accuracy and cost, and suggest thresholds."""
    from laya_plugins.analysis.evaluation.costs import Costs
    from laya_plugins.analysis.evaluation.evaluate import Goals, actions_of, evaluate
    from laya_plugins.analysis.evaluation.labels import label_type
    from laya_plugins.analysis.evaluation.scope import out_of_scope_report
    from laya_plugins.analysis.evaluation.sources import Source
    from laya_plugins.analysis.reports import evaluate as reports
    from laya_plugins.analysis.reports.page import Page
    from laya_plugins.offline import load

    if target_error is not None and review_share is not None:
        raise typer.BadParameter("give either --target-error or --review-share, not both")
    if report and not costs:
        raise typer.BadParameter("--report is about costs; give --costs too")
    for input_file in filter(None, (file, outcomes, costs, out_of_scope)):
        check_report_path(report, input_file)
    pipelines = [load(folder) for folder in (bundle, against) if folder]
    manifest, options = (
        pipelines[0].manifest,
        read_options(encoding, delimiter, decimal, date_order),
    )
    if (costs or against or out_of_scope) and manifest.model.kind != "classes":
        raise UsageError("--costs, --against and --out-of-scope are for a model of classes")
    if set(manifest.model.classes) != set(old := pipelines[-1].manifest.model.classes):
        raise UsageError(
            f"{against} has other classes ({', '.join(old)}); give both the same names"
        )
    page = Page(f"What {manifest.name} {manifest.version} costs") if report else None
    prices = Costs(costs, pipelines[0], actions_of(pipelines)) if costs else None
    joined = open_outcomes(outcomes, id_column, (label, label_type(manifest.model)), options)
    source = Source(
        pipelines, file, options, label, joined, default_label, prices.names if prices else ()
    )
    results = evaluate(source, prices, Goals(positive, target_error, review_share))
    if out_of_scope:
        gate = results["suggested_gate"]
        results["out_of_scope"] = out_of_scope_report(pipelines[0], out_of_scope, options, gate)
    for reason in source.reasons:
        progress(f"skipped {reason}")
    if page and report:
        reports.write(page, results, report)
        progress(f"wrote {report}")
    if as_json:
        tables.show(results, as_json)
    else:
        has_positive = positive or len(manifest.model.classes) <= 2
        _print(results if has_positive else _without_positive(results))


def _without_positive(results: dict[str, Any]) -> dict[str, Any]:
    """With many classes, none is the one to catch, and the mistakes matter more than the rest."""
    shown = {key: value for key, value in results.items() if key != "positive"}
    if gate := results.get("suggested_gate"):
        shown["suggested_gate"] = {key: gate[key] for key in ("when", "review_share", "error_rate")}
    if "confusion" in results:
        shown["confusion"] = [row for row in results["confusion"] if row["label"] != row["action"]]
    return shown


def _print(results: dict[str, Any]) -> None:
    from laya_plugins.analysis.reports import evaluate as reports

    shown: dict[str, Any] = results | {"rules_and_gates": reports.rule_rows(results)}
    notes, best = shown.pop("notes"), shown.pop("suggested_thresholds", None)
    if "cost" in results:
        del shown["calibration"], shown["suggested_gate"]
        shown["cost"] = reports.money(results["cost"]["total"])
        shown |= {f"cost_by_{key}": reports.cost_rows(results, key) for key in ("action", "week")}
    if scope := shown.pop("out_of_scope", None):
        shown |= {f"out_of_scope_{key}": value for key, value in scope.items()}
    if "against" in results:
        shown["actions_changed"] = shown.pop("against")["changed"]
        shown["beside_the_old_policy"] = reports.comparison_rows(results)
    tables.show(shown, as_json=False, max_rows=60 if "cost" in results else 20)
    if best:
        print(
            f"\n{reports.suggestion(results)}\n",
            *map(printable, best["text"].split("\n")),
            sep="\n",
        )
    for note in notes:
        print(f"\nNote: {printable(note['what'])}.")
