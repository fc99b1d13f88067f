"""`laya-plugins tune`."""

from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.bench import records_for
from laya_plugins.cli.options import Bundle, Data, Json, progress
from laya_plugins.errors import UsageError


def tune(
    bundle: Bundle,
    p99_ms: Annotated[float, typer.Option(min=0.001, help="The most for one batch.")] = 32.8,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="That will share this machine.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=600, help="For each trial.")] = 0.5,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Choose this machine's rung, threads and batch size."""
    import msgspec

    from laya_plugins.load import tuning
    from shared_core import profiles
    from shared_core.bundle.folder import Folder
    from shared_core.settings import RUNGS, Settings

    settings, root = Settings.resolve(replicas=replicas), Folder(bundle).root
    folder = profiles.profiles_folder(root, settings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remedy = "set LAYA_PLUGINS_PROFILES to a folder that can be written"
        raise UsageError(f"{folder}: {error.strerror}; {remedy}") from None
    pipeline, records = tuning.untuned(root, settings), records_for(root, data)
    invalid = pipeline.parser.many(records).problems
    if not (records := [record for row, record in enumerate(records) if row not in invalid]):
        raise invalid[0].at(0)
    rungs = [n for n, state in pipeline.ladder.status.items() if state == "up" and n in RUNGS[:3]]
    if not rungs:
        raise UsageError("the setting `rungs` leaves none that runs the model; unset it")
    tried = []
    for trial in tuning.trials(root, settings, rungs, records, p99_ms, seconds):
        tried.append(trial)
        if trial.batch_rows == 1:
            progress(f"trying {trial.rung} with {trial.threads} thread(s)")
    machine, choice = profiles.Machine.here(settings), tuning.choose(tried, p99_ms)
    profile = profiles.Profile(
        profiles.FORMAT, pipeline.model_digest, machine, p99_ms, choice, tried
    )
    draft = folder / f"{machine.file}.draft"
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(profile)))
    draft.replace(folder / machine.file)
    shown = msgspec.to_builtins(profile)
    tables.show(
        shown if as_json else {key: shown[key] for key in ("trials", "choice")}, as_json, 200
    )
    progress(f"wrote {folder / machine.file}")
    if choice.p99_ms > p99_ms:
        raise UsageError(f"nothing here is within {p99_ms:g} ms; the profile has the quickest")
