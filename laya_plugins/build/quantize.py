"""An FP16 or INT8 variant of a bundle, and what the change costs."""

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from laya_plugins.deploy.export.files import copy_bundle, new_folder
from laya_plugins.errors import UsageError
from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import Folder, Text, self_test
from shared_core.toolkit.models import OnnxGraph, OnnxModel, Run, SelfTest, onnx_session
from shared_core.toolkit.pipelines import (
    Pipeline,
    SharedResources,
    build_pipeline,
    run_stages,
    threads_for,
)

CALIBRATION_ROWS = 200
ROOM = 3
"""Times the variant's error here, since another processor's kernels round in other ways."""
_MATRIX_WORK = ["MatMul", "Gemm", "Conv"]


def quantize(
    bundle: Path, records: list[Any], out: Path, to: str, max_disagreement: float, overwrite: bool
) -> dict[str, Any]:
    """Write the variant, unless it changes more than a share of the decisions on `records`."""
    settings, root = Settings.resolve(), Folder(bundle).root
    original = build_pipeline(root, SharedResources.offline(settings))
    manifest = original.manifest
    if manifest.model.path is None or manifest.model.question:
        raise UsageError("only ONNX is quantised here; for this model, use its own library")
    # With an encoder the head is next to no work, and is where precision counts.
    files = [f.encoder for f in manifest.features if isinstance(f, Text) and f.encoder] or [
        manifest.model.path
    ]
    records = [records[at] for at in np.random.default_rng(0).permutation(len(records))]
    calibration = records[: min(CALIBRATION_ROWS, len(records) // 2)] if to == "int8" else []
    held_out = records[len(calibration) :]
    with new_folder(out, replace_bundle=overwrite) as draft:
        copy_bundle(root, draft)
        for file in dict.fromkeys(map(str, files)):
            graph = OnnxGraph(
                Folder(root), file, manifest.model if file == manifest.model.path else None
            )
            if not any(map(graph.has, _MATRIX_WORK)):
                raise UsageError(
                    f"{file} has no matrix products to quantise; trees gain nothing by it"
                )
            model = onnx.load_from_string(graph.serialized)
            (draft / file).unlink()
            if to == "int8":
                _to_int8(model, _inputs(root, original, calibration, settings)[file], draft / file)
            else:
                _to_fp16(model, draft / file)
        _loosen_self_test(draft, original, settings)
        (before, seconds), (after, new_seconds) = (
            _decide(p, held_out)
            for p in (original, build_pipeline(draft, SharedResources.offline(settings)))
        )
        changed = sum(old != new for old, new in zip(before, after, strict=True))
        report = {
            "records": len(held_out),
            "changed": changed,
            "changed_share": changed / len(held_out),
        }
        report |= {"speed_ratio": seconds / new_seconds, "size_ratio": _size(draft) / _size(root)}
        if changed > max_disagreement * len(held_out):
            raise UsageError(
                f"{to} changes {changed:,} of {len(held_out):,} decisions "
                f"({changed / len(held_out):.2%}) at {seconds / new_seconds:.2f}x the speed, so "
                "nothing was written; keep FP32, or raise --max-disagreement"
            )
    return report


def _loosen_self_test(draft: Path, original: Pipeline, settings: Settings) -> None:
    """It keeps the original's scores, and allows what this precision has cost, with room."""
    (draft / self_test.FILE).unlink(missing_ok=True)
    variant = build_pipeline(draft, SharedResources.offline(settings))
    test = SelfTest(Folder(original.bundle.root), variant.parser)
    if test.answers and len(test.rows):
        variant.ladder.score(test.batch, test.rows)
        gap = np.abs(test.batch.scores - test.answers.scores)[test.rows].max()
        tolerance = [float(margin + ROOM * gap) for margin in test.answers.tolerance]
        msgspec.structs.replace(test.answers, tolerance=tolerance).write(draft)


def _decide(pipeline: Pipeline, records: list[Any]) -> tuple[list[Any], float]:
    """What each record gets, and how long the model alone takes over them all."""
    batch = pipeline.parser.records(records)
    if batch.problems:
        raise UsageError(f"a record is invalid: {next(iter(batch.problems.values())).text}")
    start = time.perf_counter()
    run_stages(pipeline, batch)
    seconds = time.perf_counter() - start
    decisions = (pipeline.reporter.decision(batch, row, "", row) for row in range(len(batch)))
    # A score with no bands counts as changed if its first two digits do.
    return [
        (d.action, d.labels, d.action or [f"{v:.2g}" for v in (d.scores or {}).values()])
        for d in decisions
    ], seconds


def _inputs(
    root: Path, pipeline: Pipeline, records: list[Any], settings: Settings
) -> dict[str, list[Any]]:
    """What each graph is given for these records."""
    seen: dict[str, list[Any]] = {}

    def watched(graph: OnnxGraph, provider: str) -> Run:
        run = onnx_session.open_run(graph, provider, threads_for(settings), 0)
        calls = seen.setdefault(graph.file, [])
        return lambda inputs: run(calls.append(inputs) or inputs)  # type: ignore[func-returns-value]

    fields = [field for field in pipeline.parser.fields.values() if field.in_model]
    batch = pipeline.parser.records(records)
    if batch.problems or not records:
        raise UsageError("INT8 is calibrated on the data, so give some hundreds of valid records")
    model = OnnxModel(Folder(root), pipeline.manifest.model, fields, batch)
    score = model._scorer(watched, onnx_session.CPU)
    for row in np.arange(len(batch))[:, None]:  # one at a time, so that no padding is measured
        score(batch, row)
    return seen


def _to_int8(model: onnx.ModelProto, inputs: list[Any], path: Path) -> None:
    """Ranges are fixed now. Taken from each batch, they would let its rows influence each other."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Any:
            return inputs.pop() if inputs else None

    weights = {tensor.name for tensor in model.graph.initializer}
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"
    logging.disable(logging.WARNING)  # its advice is for those who call it by hand
    try:
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model, Path(scratch, "model.onnx"))
            quantization.quantize_static(
                Path(scratch, "model.onnx"),
                path,
                Reader(),
                op_types_to_quantize=_MATRIX_WORK,
                nodes_to_quantize=[
                    n.name
                    for n in model.graph.node
                    if n.op_type in _MATRIX_WORK and n.input[1] in weights
                ],
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # or it overflows on CPUs without VNNI
                extra_options={"OpTypesToExcludeOutputQuantization": _MATRIX_WORK},
            )
    finally:
        logging.disable(logging.NOTSET)


def _to_fp16(model: onnx.ModelProto, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(model, keep_io_types=True), path)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
