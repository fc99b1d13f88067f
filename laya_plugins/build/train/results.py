"""How a trained network does on its validation rows, as plain data."""

from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from laya_plugins.analysis import evaluate
from laya_plugins.build.train.trainer import Trainer

COVERAGES = np.linspace(0.05, 1, 20)


def summary(school: Trainer) -> dict[str, Any]:
    network = school.network
    found: dict[str, Any] = {
        "head": network.design.head,
        "parameters": sum(own.numel() for own in network.parameters()),
        "router_top_k": network.design.router_top_k,
        "num_iterations": network.design.num_iterations,
    }
    if not school.held_out:
        return found
    inputs, truth = school.held_out[0], school.held_out[1].numpy()
    scores = school.scores(inputs)
    with torch.no_grad():
        chosen = network.study(inputs).chosen.flatten().numpy()
    found["validation_rows"] = len(truth)
    found |= (_of_classes if network.design.head == "classes" else _of_scores)(scores, truth)
    return found | {
        "suggested_gate": school.gate and school.gate["when"],
        "expert_usage": (np.bincount(chosen, minlength=len(network.down)) / len(chosen)).tolist(),
        "curves": [curve._asdict() for curve in school.curves],
    }


def _of_classes(scores: Any, truth: Any) -> dict[str, Any]:
    right, confidence = scores.argmax(axis=1) == truth, scores.max(axis=1)
    present = [at for at in range(scores.shape[1]) if 0 < np.mean(truth == at) < 1]
    areas = [roc_auc_score(truth == at, scores[:, at]) for at in present]
    return {
        "accuracy": float(right.mean()),
        "auc": float(np.mean(areas)) if areas else None,
        **evaluate.calibration(confidence, right),
        "by_coverage": _by_coverage("accuracy", right, -confidence),
    }


def _of_scores(scores: Any, truth: Any) -> dict[str, Any]:
    errors = np.abs(scores[:, 0] - truth)
    found: dict[str, Any] = {"mean_absolute_error": float(errors.mean())}
    found["root_mean_squared_error"] = float(np.sqrt(np.mean(errors**2)))
    if scores.shape[1] == 2:
        found["within_two_deviations"] = float(np.mean(errors < 2 * np.sqrt(scores[:, 1])))
        found["by_coverage"] = _by_coverage("mean_absolute_error", errors, scores[:, 1])
    return found


def _by_coverage(name: str, values: Any, doubt: Any) -> list[dict[str, float]]:
    """Over the records that it is surest of."""
    ordered = values[np.argsort(doubt, kind="stable")]
    means = (float(ordered[: max(1, round(own * len(ordered)))].mean()) for own in COVERAGES)
    return [
        {"coverage": float(own), name: mean} for own, mean in zip(COVERAGES, means, strict=True)
    ]
