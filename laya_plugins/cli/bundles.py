"""Describing a bundle that a command has just written."""

from pathlib import Path

from laya_plugins.cli.options import progress

NAMES_SHOWN = 20


def describe(bundle: Path) -> None:
    """Print the outputs and features that were inferred, since only the user can confirm them."""
    from shared_core.toolkit.bundles import Folder, read_manifest

    manifest = read_manifest(Folder(bundle))
    model, features = manifest.model, manifest.features
    renamed = [
        f"{old_name} -> {new_name}"
        for old_name, new_name in zip(model.trained_as, model.classes, strict=False)
    ]
    lines = {
        f"{manifest.name} {manifest.version} gives": renamed or list(model.classes),
        "The model reads": [feature.name for feature in features if feature.in_model],
        "Features for rules only": [feature.name for feature in features if not feature.in_model],
    }
    if windows := manifest.windowed_features:
        lines["Windows that the bundle computes"] = [window.name for window in windows]
    for title, names in lines.items():
        more = f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
        shown = ", ".join(
            name if name.isprintable() else repr(name) for name in names[:NAMES_SHOWN]
        )
        progress(f"{title}: {shown or 'none'}{more}")
    if any(window.is_required for window in windows) and not manifest.fallback_actions:
        progress(
            "The model cannot do without its windows. Set fallback_actions in the manifest, or "
            "requests will fail while Redis is down."
        )
    if manifest.cache.student:
        progress(
            f"The cache starts taught, at max_disagreement = {manifest.cache.max_disagreement}. "
            "`replay` shows how many more hits a larger one gives."
        )
