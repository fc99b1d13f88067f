"""The public `train` function."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from laya_plugins.analysis.reports.page import Page
from laya_plugins.build.pack.options import PackOptions
from laya_plugins.build.train.config import Head, TrainingConfig, with_overrides
from laya_plugins.deploy.export.files import check_free, new_folder
from laya_plugins.errors import UsageError
from shared_core.api.extras import require
from shared_core.toolkit.bundles import Folder, read_manifest

StrPath = str | os.PathLike[str]

log = logging.getLogger("laya_plugins")

CHANCE_AUC = 0.55


def train(
    data: Any = None,
    *,
    out: StrPath,
    label: str | None = None,
    preferences: Any = None,
    from_bundle: StrPath | None = None,
    name: str | None = None,
    version: str | None = None,
    drop: Sequence[str] = (),
    head: Head | None = None,
    width: int | None = None,
    num_experts: int | None = None,
    router_top_k: int | None = None,
    num_iterations: int | None = None,
    class_weights: str | Mapping[Any, float] | None = None,
    epochs: int | None = None,
    validation_share: float | None = None,
    review_share: float | None = None,
    anchor: float | None = None,
    seed: int | None = None,
    report: StrPath | None = None,
    overwrite: bool = False,
    windows: StrPath | None = None,
    encoder: StrPath | None = None,
    text: str | None = None,
    prefix: str | None = None,
    out_of_scope: Any = None,
    target_error: float | None = None,
    teach: Any = None,
) -> dict[str, Any]:
    """Train a model, write its bundle to `out`, and return its metrics on the validation rows.

    Give labelled `data`, `preferences` or both. With only `from_bundle`, the existing network is
    exported again. `docs/train.md` is the guide.

    Args:
        data: Labelled records: a DataFrame, a list of records, or a file.
        out: The folder to write the bundle to.
        label: The column of `data` that has the correct answers.
        preferences: Records with the columns `better` and `worse`, each of which names a class.
            They take the same forms as `data`.
        from_bundle: A bundle written by `train`, to continue from. Its manifest and rules are
            kept. It cannot be combined with `drop`, `windows`, `head`, `width` or `num_experts`.
        name: The bundle's name. By default it is that of `from_bundle`, or else of `out`.
        version: The bundle's version. By default it is "v1", or the one after `from_bundle`'s.
        drop: Columns to leave out.
        head: What the model outputs: "classes", "score" (a number) or "continuous" (a mean and a
            variance). By default it is inferred from the label.
        width: The hidden size. The default is 64.
        num_experts: The number of experts. The default is 8.
        router_top_k: How many experts each record uses. The default is 2.
        num_iterations: How many times the experts refine the scores. The default is 2.
        class_weights: "balanced", a mapping from class to weight, or text such as "fraud=5".
        epochs: The maximum number of epochs. The default is 60.
        validation_share: The share of rows to hold out for validation. The default is 0.15.
        review_share: The share of records that the suggested gate sends to review. The default is
            0.05, and 0 adds no gate.
        anchor: How strongly training on preferences is held close to the starting model, as the
            weight of the KL divergence. The default is 0.1.
        seed: The random seed. The default is 0.
        report: A file to write an HTML report to.
        overwrite: Whether to replace an existing bundle at `out`.
        windows: The TOML file of windowed features with which `backfill` made `data`. The bundle
            then computes those columns itself.
        encoder: The hub name or folder of a sentence encoder. With one, the model is a router: that
            encoder and a logistic regression, which needs no PyTorch. It takes none of the
            network's options, and `from_bundle` then only lends its manifest and rules.
        text: The column that the encoder reads, or several joined as in "subject+body". By default
            it is all columns of free text.
        prefix: What to put before each text. By default it is the encoder's own prompt.
        out_of_scope: For a router: examples of requests that no class should get, in any form that
            `data` takes, or as a list of texts. The gate sends such requests to review.
        target_error: In place of `review_share`: the error rate to keep on unreviewed records.
        teach: For a router: unlabelled records on which to teach the cache's student, as in `pack`.

    Returns:
        The metrics that `laya-plugins train --json` prints, such as `accuracy` and
        `suggested_gate`.

    Raises:
        LayaError: If the data or an option is invalid, or the bundle's answers differ from the
            network's. No bundle is written.
        ImportError: If the `train` extra is not installed, or `report` needs the `report` extra.
    """
    if (data is None) != (label is None):
        raise UsageError(
            "give both the labelled records and the name of their label column, or neither"
        )
    if target_error is not None and review_share is not None:
        raise UsageError("give either target_error or review_share, not both")
    if report and (Path(report).is_dir() or not Path(report).parent.is_dir()):
        raise UsageError(f"cannot write {report}; name a new file in a folder that exists")
    require(*(("pack",) if encoder else ("train", "torch")), "pandas", "sklearn", "skl2onnx")
    from laya_plugins.analysis.reports import train as html_report
    from laya_plugins.build.pack import repack
    from laya_plugins.build.windows.definitions import Definitions

    goals = {"review_share": review_share, "target_error": target_error}
    config = with_overrides(
        TrainingConfig(),
        epochs=epochs,
        anchor=anchor,
        seed=seed,
        validation_share=validation_share,
        **goals,
    )
    shape = {"head": head, "width": width, "num_experts": num_experts}
    routing = {"router_top_k": router_top_k, "num_iterations": num_iterations}
    if overwrite and not from_bundle:
        repack.check_no_rule_is_lost(Path(out), f"to continue training it, add --from {out}", 1)
    definitions = Definitions(windows) if windows else None
    dropped = [*([drop] if isinstance(drop, str) else drop)]
    dropped += definitions.not_for_training if definitions else ()
    page = Page(f"Training {name or Path(out).resolve().name}") if report else None

    if encoder:
        from laya_plugins.analysis.evaluation.scope import OUT_OF_SCOPE
        from laya_plugins.build.pack.pack import write_bundle
        from laya_plugins.build.train.router import train_router

        tuning = {"preferences": preferences, "epochs": epochs, "anchor": anchor}
        _refuse(shape | routing | tuning | {"head": None if head == "classes" else head}, "with")
        if data is None:
            raise UsageError("a router learns from labelled records; give them, and their label")
        old_actions = read_manifest(Folder(from_bundle)).all_actions if from_bundle else None
        if out_of_scope is not None and old_actions and OUT_OF_SCOPE not in old_actions:
            raise UsageError(
                "--from keeps the old gate, which would not catch the new out-of-scope class; "
                "train without --from, and copy your rules into the new bundle"
            )
        has_target = any(goal is not None for goal in goals.values())
        check_free(Path(out), replace_bundle=overwrite)
        request = PackOptions(None, data, Path(out), label, None, None, encoder, None, None)
        request = request._replace(windows=windows, teach=teach, text=text, prefix=prefix)
        packed, summary = train_router(
            request, out_of_scope, dropped, class_weights, config, has_target
        )
        write_bundle(packed, name, version, from_bundle, overwrite, 1)
    else:
        from laya_plugins.build.train import optimizer, results
        from laya_plugins.build.train.trainer import Trainer
        from laya_plugins.build.windows.manifests import declare_windows

        _refuse(
            {"text": text, "prefix": prefix, "out_of_scope": out_of_scope, "teach": teach},
            "without",
        )
        if from_bundle and (drop or windows or any(shape.values())):
            raise UsageError(
                "when training continues from a bundle, its columns, windows, head, width and "
                "number of experts cannot change; leave those options out"
            )
        with (
            new_folder(Path(out), replace_bundle=overwrite) as draft,
            optimizer.repeatable(config.seed),
        ):
            trainer = Trainer(draft, config, data, label, preferences)
            if from_bundle:
                trainer.resume(Path(from_bundle), name, version, **routing)
            else:
                trainer.start_new(
                    name or Path(out).resolve().name, version or "v1", dropped, **shape, **routing
                )
            trainer.learn_and_tune(class_weights)
            trainer.finish()
            summary = results.summary(trainer)
            if definitions:
                declare_windows(draft, definitions)
                repack.check_loads(draft, definitions.path)
    if (auc := summary.get("auc")) is not None and auc < CHANCE_AUC:
        log.warning("the model is no better than guessing; check which columns it reads")
    if page and report:
        html_report.write(page, summary, Path(report))
    return summary


def _refuse(options: Mapping[str, Any], relation: str) -> None:
    for option in (option for option, value in options.items() if value is not None):
        remedy = "leave it out" if relation == "with" else "give --encoder too, even with --from"
        raise UsageError(
            f"--{option.replace('_', '-')} does not apply {relation} an encoder; {remedy}"
        )
