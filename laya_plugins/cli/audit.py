"""`laya-plugins audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import (
    DateOrder,
    Decimal,
    DefaultLabel,
    Delimiter,
    Encoding,
    IdColumn,
    Json,
    OutcomesFile,
    check_report_path,
    open_outcomes,
    progress,
    read_options,
)
from laya_plugins.errors import UsageError

app = typer.Typer(
    help="Verify, search, export or erase from an audit trail (trace).", no_args_is_help=True
)

Trace = Annotated[
    Path,
    typer.Argument(
        metavar="TRACE", help="The trace's folder (the setting trace_dir), or one file in it."
    ),
]
Wanted = Annotated[
    str, typer.Argument(metavar="ID", help="A decision's id, or the value of a feature of type id.")
]


@app.command()
def verify(
    trace: Trace,
    bundles: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[BUNDLE...]",
            help="Bundles that made decisions in the trace but are missing from its archive.",
        ),
    ] = None,
    sealed: Annotated[
        bool,
        typer.Option(
            "--sealed", help="Also fail if a file has no seal, which its writer adds on closing it."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Verify a trace's hash chain, and re-decide its records.

    The exit status is 1 if verification fails. If the trace was written with a key, set
    LAYA_PLUGINS_TRACE_KEY.
    """
    from laya_plugins.analysis.audit import chains, verification
    from laya_plugins.analysis.audit.bundles import TraceBundles
    from laya_plugins.analysis.audit.records import TraceReader
    from shared_core.api.settings import Settings

    settings = Settings.resolve()
    trace_chains = chains.ChainVerifier(chains.files_of(trace), settings.trace_key, trace.is_dir())
    report = verification.verify(
        trace_chains, TraceBundles(trace, bundles or [], settings), TraceReader(trace, settings)
    )
    report["passed"] &= not (sealed and report["unsealed"])
    tables.show(report, as_json)
    if report["warning"]:
        progress(f"WARNING: {report['warning']}")
    raise typer.Exit(0 if report["passed"] else 1)


@app.command()
def find(
    trace: Trace,
    wanted: Wanted,
    explain: Annotated[
        bool,
        typer.Option(
            "--explain", help="Also explain each decision, using the bundle that made it."
        ),
    ] = False,
) -> None:
    """Print each decision that has this id or request id, as a line of JSON, oldest first.

    Changes to a live list's entry of that name are printed too.
    """
    import msgspec

    from laya_plugins.analysis.audit import lookup
    from laya_plugins.analysis.audit.bundles import TraceBundles
    from laya_plugins.analysis.audit.records import TraceReader, as_recorded, record_of
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import explainer

    settings, count = Settings.resolve(), 0
    bundles, reader = TraceBundles(trace, [], settings), TraceReader(trace, settings)
    for place, stored in sorted(lookup.find(reader, wanted), key=lambda found: found[1].time):
        count, entry = count + 1, reader.decrypted(stored)
        print(json.dumps({**msgspec.to_builtins(entry), "place": str(place)}))
        if not explain:
            continue
        if not (pipeline := bundles.get(entry.digest)):
            raise UsageError(bundles.problems[entry.digest])
        if entry.error and entry.error.startswith("[InvalidInput]"):
            progress("the record was invalid, so there is nothing to explain beyond its error")
        elif (record := record_of(pipeline, entry)) is None:
            progress("the decision cannot be explained: it may depend on a redacted value")
        else:
            if entry.source in ("similar", "learned", "fallback"):
                progress(
                    f"the decision's source was {entry.source}; this explains the model's answer"
                )
            batch = pipeline.parser.records([record])
            explanation = explainer.explain(as_recorded(pipeline, [entry]), batch)
            inputs = explanation.inputs | dict.fromkeys(entry.redacted, "(redacted)")
            print(f"\n{msgspec.structs.replace(explanation, inputs=inputs, flags=entry.flags)}\n")
    changes = lookup.find_list_changes(reader, wanted)
    for place, change in sorted(changes, key=lambda found: found[1].time):
        count += 1
        print(json.dumps({**msgspec.to_builtins(change), "place": str(place)}))
    for problem in reader.problems:
        progress(problem)
    if not count:
        hint = (
            ""
            if settings.trace_key
            else ", and searching a sensitive one needs LAYA_PLUGINS_TRACE_KEY"
        )
        if settings.trace_encryption_key:
            hint = ", and a sensitive one is not found once it is erased"
        raise UsageError(
            f"no decision in {trace} has the id {wanted!r}. A request that was refused is not "
            f"traced. Only features of type id are searched{hint}"
        )


@app.command()
def export(
    trace: Trace,
    out: Annotated[Path, typer.Option(help="The file to write: .parquet or .csv.")],
    model: Annotated[
        str | None, typer.Option(help="The bundle's name, if the trace has several.")
    ] = None,
    outcomes: OutcomesFile = None,
    id_column: IdColumn = None,
    label: Annotated[str | None, typer.Option(help="The column to add from --outcomes.")] = None,
    default_label: DefaultLabel = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Write each decision with its features and window values, as a table to train on."""
    from laya_plugins.analysis.audit.export import LabelColumn, export
    from laya_plugins.analysis.audit.records import TraceReader
    from shared_core.api.settings import Settings

    if bool(outcomes) != bool(label):
        raise typer.BadParameter("--outcomes and --label need each other; give both")
    check_report_path(out, outcomes or trace)
    reader = TraceReader(trace, Settings.resolve())
    options = read_options(encoding, delimiter, decimal, date_order)
    joined = open_outcomes(outcomes, id_column, (label or "", "text"), options)
    column = LabelColumn(label, joined, default_label) if label and joined else None
    count, notes = export(reader, out, model, column)
    for note in notes:
        progress(note)
    progress(f"wrote {count:,} decisions to {out}")


@app.command()
def erase(trace: Trace, wanted: Wanted, as_json: Json = False) -> None:
    """Make the encrypted values of each decision that has this id unreadable, for good.

    Finding a sensitive id needs LAYA_PLUGINS_TRACE_ENCRYPTION_KEY. The exit status is 1 if no
    decision has the id, or if some could not be searched or were not encrypted.
    """
    from laya_plugins.analysis.audit import lookup
    from laya_plugins.analysis.audit.records import TraceReader
    from shared_core.api.settings import Settings

    reader = TraceReader(trace, Settings.resolve())
    counts = lookup.erase(reader, wanted)
    notes = list(reader.problems)
    if not counts["decisions"]:
        notes.append(f"no decision has the id {wanted!r}, or it is sensitive and already erased")
    if counts["not_encrypted"]:
        notes.append("some decisions have no encrypted values; delete their files to remove them")
    tables.show({"passed": not notes, **counts, "notes": [{"what": n} for n in notes]}, as_json)
    raise typer.Exit(bool(notes))
