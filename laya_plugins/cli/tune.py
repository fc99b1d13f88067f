"""`laya-plugins tune`."""

from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.bench import records_for
from laya_plugins.cli.options import Bundle, Data, Json, progress
from laya_plugins.errors import UsageError
from shared_core.api.errors import at_row


def tune(
    bundle: Bundle,
    p99_ms: Annotated[
        float, typer.Option(min=0.001, help="The p99 latency limit for one batch, in milliseconds.")
    ] = 32.8,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="The number of replicas that will share this machine.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=600, help="How long each trial runs.")
    ] = 0.5,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Find the best backend, threads and batch size for this machine.

    The choice is saved as a hardware profile, which is used when the bundle is loaded on this kind
    of machine.
    """
    import msgspec

    from laya_plugins.analysis.bench import tuner
    from shared_core.api.settings import Settings
    from shared_core.toolkit.bundles import Folder
    from shared_core.toolkit.pipelines import profiles

    settings, root = Settings.resolve(replicas=replicas), Folder(bundle).root
    folder = profiles.profiles_folder(root, settings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remedy = "set LAYA_PLUGINS_PROFILES to a folder that can be written"
        raise UsageError(f"{folder}: {error.strerror}; {remedy}") from None
    pipeline, records = tuner.untuned(root, settings), records_for(root, data)
    invalid = pipeline.parser.many(records).problems
    if not (records := [record for row, record in enumerate(records) if row not in invalid]):
        raise at_row(invalid[0].error(), 0)
    rungs = [
        n
        for n, state in pipeline.ladder.status.items()
        if state == "up" and n not in ("reference", "rules")
    ]
    if not rungs:
        raise UsageError("the setting `rungs` excludes every rung that can be tuned; unset it")
    trials = []
    for trial in tuner.trials(root, settings, rungs, records, p99_ms, seconds):
        trials.append(trial)
        if trial.batch_rows == 1:
            progress(f"trying {trial.rung} with {trial.threads} thread(s)")
    machine, (choice, reason) = profiles.Machine.here(settings), tuner.choose(trials, p99_ms)
    profile = profiles.Profile(
        profiles.FORMAT, pipeline.bundle.model_digest, machine, p99_ms, choice, trials, reason
    )
    draft = folder / f"{machine.file}.draft"
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(profile)))
    draft.replace(folder / machine.file)
    report = msgspec.to_builtins(profile)
    tables.show(
        report if as_json else {key: report[key] for key in ("trials", "choice")}, as_json, 200
    )
    if not as_json:
        typer.echo(f"Chose {tuner.describe(choice)}. {reason}")
    progress(f"wrote {folder / machine.file}")
    if choice.p99_ms > p99_ms:
        raise UsageError(
            f"no trial had a p99 within {p99_ms:g} ms; the profile uses the fastest one"
        )
