"""Whether the bundle in a folder is meant to replace the one that is serving."""

import logging
from pathlib import Path

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import MANIFEST, BundlePath, Folder
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.pipeline.pipeline import Pipeline

log = logging.getLogger("laya_plugins")


def holds_candidate(folder: BundlePath, serving: Pipeline, is_watched: bool) -> bool:
    """Return whether a folder holds a candidate for the serving bundle.

    A watched folder may still be empty. All of a server's bundles share the setting
    `candidate`, so the folder may also be meant for a bundle of another name.
    """
    if is_watched and not Path(folder, MANIFEST).exists():
        return False
    serving_name, candidate_name = serving.manifest.name, read_manifest(Folder(folder)).name
    if candidate_name != serving_name:
        log.warning(
            "%s: the candidate is named %r, so it is not tried here", serving_name, candidate_name
        )
    return candidate_name == serving_name


def check_safe_to_reload(serving: Pipeline, new: Pipeline, folder: Path) -> None:
    """Refuse a bundle that loads but is probably a mistake: renamed, or without its rules.

    Only automatic reloads are checked, because nobody asked for that particular change.
    """
    if new.manifest.name != (name := serving.manifest.name):
        raise BundleError(f"it is no longer named {name!r}; restart to change the name")
    had_rules = any(rule.name for rule in [*serving.policy.rules, *serving.policy.gates])
    rules = new.manifest.rules
    if had_rules and not (rules and Folder(folder).text(rules.path).strip()):
        raise BundleError(
            "it no longer has any rules; if that is intended, leave a comment in the rules file"
        )
