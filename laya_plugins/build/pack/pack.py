"""The public `pack` function, which turns a trained model into a bundle."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from laya_plugins.build.pack.options import FilePath, PackOptions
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
    out: FilePath,
    name: str | None = None,
    version: str | None = None,
    from_bundle: FilePath | None = None,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    kind: Kind | None = None,
    encoder: FilePath | None = None,
    question: Any = None,
    overwrite: bool = False,
    files: FilePath | None = None,
    windows: FilePath | None = None,
    teach: Any = None,
    text: str | Sequence[str] | None = None,
    prefix: str | None = None,
) -> Path:
    """Write a bundle for a trained model, and check that the two give the same answers.

    Args:
        model: The trained model: an object, a file, an MLflow folder, a Hugging Face name or
            folder, or a factory named as "package.module:factory".
        data: Sample data in the form that the model takes: a DataFrame, an array, a sparse matrix
            or a list of texts. A file or a list of records also works if the dtypes can be
            inferred from the values and the model.
        out: The folder to create for the bundle.
        name: The bundle's name, by default the name of `out`.
        version: The bundle's version. The default is "v1", or the version after `from_bundle`'s.
        from_bundle: An existing bundle to make the next version of. The new bundle keeps its name,
            its rules, and the parts of its manifest that do not describe the old model.
        label: The column of `data` that holds the true labels. A warning is logged if the
            accuracy on them is near chance.
        classes: Names for the model's outputs, in order.
        kind: Whether the outputs are "classes", "labels" or "scores". It is needed only if the
            model does not show this.
        encoder: The hub name or folder of a sentence encoder. The model receives its embedding
            in place of the data's text column.
        question: The question to answer, as a dict or a JSON file, if `model` is a checkpoint of
            `laya`. `data` is then optional.
        overwrite: Whether to replace a bundle at `out`.
        files: For a factory: a file or a folder. The file, or the folder's contents, are copied
            into the bundle.
        windows: The TOML file of windowed features with which `backfill` made `data`. The bundle
            then computes those columns itself. The default is the windows of `from_bundle`.
        teach: Unlabelled records, as a file, a DataFrame, or a list of records or texts. The cache
            gets `mode = "learned"`, and its student starts from the model's answers to these.
        text: The column that a transformer reads, if the data has several of text. "subject+body"
            joins two with a space, and a list of two names is a pair, as for a cross-encoder.
        prefix: What to put before each text, such as "query: " for an e5 encoder. The default is
            the encoder's own prompt, if it has one.

    Returns:
        The bundle's folder.

    Raises:
        LayaError: If an argument is invalid, the model cannot be converted, or the bundle's
            answers differ from the model's. Nothing is written in that case.
    """
    options = PackOptions(model, data, Path(out), label, classes, kind, encoder, question, files)
    options = options._replace(windows=windows, teach=teach, text=text, prefix=prefix)
    write_bundle(options, name, version, from_bundle, overwrite)
    return options.out


def write_bundle(
    options: PackOptions,
    name: str | None,
    version: str | None,
    from_bundle: FilePath | None,
    overwrite: bool,
    generated_gates: int = 0,
) -> "Verification | None":
    """Do the work of `pack`. Returns the verification summary, or `None` for a checkpoint.

    A bundle that is overwritten may have `generated_gates` gates.
    """
    out, is_checkpoint = options.out, options.question is not None
    if is_checkpoint and any((options.label, options.classes, options.kind, options.encoder)):
        raise UsageError(
            "a question defines the classes, so it cannot be combined with label, classes, kind "
            "or encoder"
        )
    if is_checkpoint and (options.text or options.prefix):
        raise UsageError("a checkpoint reads the feature `state`; leave out --text and --prefix")
    if not is_checkpoint and options.data is None:
        raise UsageError(
            "give a sample of records as --data or, for a checkpoint of laya, a --question"
        )
    if is_checkpoint:
        require("checkpoint", "laya", "tomlkit")
    else:
        require("pack", "pandas", "sklearn", "skl2onnx", "tomlkit")
    from laya_plugins.build.pack import repack
    from laya_plugins.build.windows.definitions import Definitions
    from laya_plugins.build.windows.manifests import declare_windows

    old_folder = from_bundle and Folder(from_bundle)
    old_manifest = read_manifest(old_folder) if old_folder else None
    name = name or (old_manifest.name if old_manifest else out.resolve().name)
    version = version or (repack.next_version(old_manifest.version) if old_manifest else "v1")
    if overwrite and not old_folder:
        repack.check_no_rule_is_lost(out, f"to keep them, add --from {out}", generated_gates)
    windows = Definitions(options.windows) if options.windows else None
    with new_folder(out, replace_bundle=overwrite) as draft:
        summary, settings = None, dict[str, Any]()
        if is_checkpoint:
            from laya_plugins.build.pack import checkpoints

            checkpoints.write(draft, options, name, version)
        else:
            from laya_plugins.build.pack import drafts

            summary, settings = drafts.write(draft, options, name, version, old_manifest)
        if windows:
            declare_windows(draft, windows)
        if old_folder:
            repack.inherit(
                draft, old_folder.root, [*windows.tables, *windows.columns] if windows else ()
            )
            repack.check_loads(draft, old_folder.root, **settings)
        elif windows:
            repack.check_loads(draft, windows.path, **settings)
        if options.teach is not None:
            from laya_plugins.build.teach import teach

            teach(draft, options.teach, options.reading, **settings)
    return summary
