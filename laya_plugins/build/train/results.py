"""What `train` reports of a network."""

from typing import Any

import numpy as np
import torch

from laya_plugins.build.train import metrics
from laya_plugins.build.train.trainer import Trainer


def summary(trainer: Trainer) -> dict[str, Any]:
    """Return what `train` reports. If no data was given, it only describes the network."""
    network = trainer.network
    report: dict[str, Any] = {
        "head": network.config.head,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "router_top_k": network.config.router_top_k,
        "num_iterations": network.config.num_iterations,
    }
    if not trainer.held_out:
        return report
    inputs, truth = trainer.held_out[0], trainer.held_out[1].numpy()
    scores = trainer.scores(inputs)
    with torch.no_grad():
        chosen = network.forward_dense(inputs).chosen.flatten().numpy()
    report["validation_rows"] = len(truth)
    report |= (metrics.of_classes if network.config.head == "classes" else metrics.of_numbers)(
        scores, truth
    )
    return report | {
        "suggested_gate": trainer.gate and trainer.gate["when"],
        "expert_usage": (np.bincount(chosen, minlength=len(network.down)) / len(chosen)).tolist(),
        "curves": [curve._asdict() for curve in trainer.curves],
    }
