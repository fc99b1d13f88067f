"""`pack`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from laya_plugins.build.pack.options import PackOptions, Place
from laya_plugins.deploy.export.files import new_folder
from laya_plugins.errors import UsageError
from shared_core.api.extras import require
from shared_core.toolkit.bundles import Folder, Kind, read_manifest

if TYPE_CHECKING:
    from laya_plugins.build.pack.verification import Verification


def pack(
    model: Any,
    *,
    data: Any = None,
    out: Place,
    name: str | None = None,
    version: str | None = None,
    from_bundle: Place | None = None,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    kind: Kind | None = None,
    encoder: Place | None = None,
    question: Any = None,
    overwrite: bool = False,
    files: Place | None = None,
) -> Path:
    """Write a bundle for a trained model, and prove that the two give the same answers.

    Args:
        model: An object, a file, an MLflow folder, a hub name, or "package.module:factory".
        data: A sample, in the form that the model takes: a DataFrame, an array, a sparse matrix
            or texts. Records or a file will do where the model tells the dtypes.
        out: The bundle's new folder.
        name: The bundle's name, by default the folder's.
        version: Its version, by default "v1" or the one after that of `from_bundle`.
        from_bundle: A bundle to be the next version of, whose rules and manifest it keeps.
        label: The column of `data` with the right answers. A poor accuracy is logged.
        classes: Names for the model's outputs, in order.
        kind: What those outputs are, if the model does not tell.
        encoder: A sentence encoder, whose embedding the model takes in place of the data's text.
        question: A dict or a JSON file, if `model` is a checkpoint of `laya`. `data` is optional.
        overwrite: Whether to replace a bundle at `out`.
        files: For a factory: a file, or a folder whose contents, to copy into the bundle.

    Returns:
        The bundle's folder.

    Raises:
        LayaError: If the model cannot be converted, or an answer differs. Nothing is written.
    """
    request = PackOptions(model, data, Path(out), label, classes, kind, encoder, question, files)
    write_bundle(request, name, version, from_bundle, overwrite)
    return request.out


def write_bundle(
    request: PackOptions,
    name: str | None,
    version: str | None,
    from_bundle: Place | None,
    overwrite: bool,
) -> "Verification | None":
    """As `pack`. Returns what the proof covered, except for a checkpoint."""
    out, is_checkpoint = request.out, request.question is not None
    if is_checkpoint and any((request.label, request.classes, request.kind, request.encoder)):
        raise UsageError(
            "a question says what the classes are; give no label, classes, kind or encoder"
        )
    if not is_checkpoint and request.data is None:
        raise UsageError(
            "give a sample of records as --data or, for a checkpoint of laya, a --question"
        )
    if is_checkpoint:
        require("checkpoint", "laya", "tomlkit")
    else:
        require("pack", "pandas", "sklearn", "skl2onnx", "tomlkit")
    from laya_plugins.build.pack import repack

    old = from_bundle and Folder(from_bundle)
    was = read_manifest(old) if old else None
    name = name or (was.name if was else out.resolve().name)
    version = version or (repack.next_version(was.version) if was else "v1")
    if overwrite and not old:
        repack.check_no_rule_is_lost(out, f"to keep them, add --from {out}")
    with new_folder(out, replace_bundle=overwrite) as draft:
        evidence, settings = None, dict[str, Any]()
        if is_checkpoint:
            from laya_plugins.build.pack import checkpoints

            checkpoints.write(draft, request, name, version)
        else:
            from laya_plugins.build.pack import drafts

            evidence, settings = drafts.write(draft, request, name, version, was)
        if old:
            repack.inherit(draft, old.root)
            repack.check_it_loads(draft, old.root, **settings)
    return evidence
