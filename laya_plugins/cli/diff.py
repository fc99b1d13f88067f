"""`laya-plugins diff`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laya_plugins.cli.options import Json
from shared_core.api.errors import BundleError

if TYPE_CHECKING:
    from shared_core.toolkit.pipelines import Pipeline


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The old bundle's folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The new bundle's folder.")],
    as_json: Json = False,
) -> None:
    """List the differences between two bundles, rule by rule."""
    from laya_plugins.offline import load
    from shared_core.toolkit.bundles import provenance

    def loaded(bundle: Path) -> "Pipeline":
        try:
            return load(bundle)
        except BundleError as error:
            raise BundleError(f"in {bundle}: {error.message}") from None

    before, after = loaded(old).bundle, loaded(new).bundle
    changes = provenance.changes(before.leaves, after.leaves)
    if as_json:
        print(json.dumps({"old": before.digest, "new": after.digest, "changes": changes}))
        return
    lines = [f"{before.digest[:12]} -> {after.digest[:12]}{'' if changes else ': the same'}"]
    for change in changes:
        lines += ["", f"{change['change']}: {change['part']}"]
        lines += [f"  {s} {change[key]}" for s, key in (("-", "old"), ("+", "new")) if change[key]]
    print("\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines))
