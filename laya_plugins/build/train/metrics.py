"""A trained model's metrics on its validation rows, as plain data."""

from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from laya_plugins.analysis.evaluation.confidence import calibration

COVERAGES = np.linspace(0.05, 1, 20)


def of_classes(scores: Any, truth: Any) -> dict[str, Any]:
    is_correct, confidence = scores.argmax(axis=1) == truth, scores.max(axis=1)
    present = [index for index in range(scores.shape[1]) if 0 < np.mean(truth == index) < 1]
    areas = [roc_auc_score(truth == index, scores[:, index]) for index in present]
    return {
        "accuracy": float(is_correct.mean()),
        "auc": float(np.mean(areas)) if areas else None,
        **calibration(confidence, is_correct),
        "by_coverage": _by_coverage("accuracy", is_correct, -confidence),
    }


def of_numbers(scores: Any, truth: Any) -> dict[str, Any]:
    errors = np.abs(scores[:, 0] - truth)
    figures: dict[str, Any] = {"mean_absolute_error": float(errors.mean())}
    figures["root_mean_squared_error"] = float(np.sqrt(np.mean(errors**2)))
    if scores.shape[1] == 2:
        figures["within_two_deviations"] = float(np.mean(errors < 2 * np.sqrt(scores[:, 1])))
        figures["by_coverage"] = _by_coverage("mean_absolute_error", errors, scores[:, 1])
    return figures


def _by_coverage(name: str, values: Any, uncertainty: Any) -> list[dict[str, float]]:
    """For each coverage, return the mean of `values` over that share of the surest records."""
    ordered = values[np.argsort(uncertainty, kind="stable")]
    means = (
        float(ordered[: max(1, round(coverage * len(ordered)))].mean()) for coverage in COVERAGES
    )
    return [
        {"coverage": float(coverage), name: mean}
        for coverage, mean in zip(COVERAGES, means, strict=True)
    ]
