"""The training loop, the losses for labels and preferences, and temperature calibration."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

from laya_plugins.build.train.network import Network, imbalance, variance

LEARNING_RATE = 3e-3
TUNING_RATE = 5e-4
WEIGHT_DECAY = 0.05
BALANCE_LOSS_WEIGHT = 0.02
PATIENCE = 8
"""Training stops after this many epochs in which the validation loss falls by under `MIN_GAIN`."""
MIN_GAIN = 1e-4
SCORING_BATCH_ROWS = 4096

Loss = Callable[[Tensor, Tensor], Tensor]
"""A loss function. It takes the raw scores of some rows, and the indices of those rows."""


class TrainingPhase(NamedTuple):
    """All the inputs of one training phase, with its loss and its training and validation rows."""

    name: str
    inputs: Tensor
    loss: Loss
    training: Tensor
    validation: Tensor
    rate: float = LEARNING_RATE


class LearningCurve(NamedTuple):
    name: str
    training: list[float]
    validation: list[float]
    """The validation loss before training, and then after each epoch."""
    best: int


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Seed PyTorch and limit it to one thread, for the duration of the block.

    Steps this small gain little from more threads, and become very slow with them on a busy
    machine.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def label_loss(network: Network, labels: Tensor, weights: Tensor | None) -> Loss:
    """Return the head's loss: cross-entropy, mean squared error or Gaussian log-likelihood."""
    if network.config.head == "classes":
        return lambda raw, rows: functional.cross_entropy(raw, labels[rows], weights)
    scaled = ((labels - network.target[0]) / network.target[1]).float()
    if network.config.head == "score":
        return lambda raw, rows: functional.mse_loss(raw[:, 0], scaled[rows])
    return lambda raw, rows: functional.gaussian_nll_loss(
        raw[:, 0], scaled[rows], variance(raw[:, 1])
    )


def preference_loss(network: Network, inputs: Tensor, pairs: Tensor, anchor: float) -> Loss:
    """Return the Bradley-Terry loss plus `anchor` times the KL divergence from the start model."""
    temperature = network.temperature.clone()
    initial = (raw_scores(network, inputs) / temperature).log_softmax(1)

    def loss(raw: Tensor, rows: Tensor) -> Tensor:
        current = (raw / temperature).log_softmax(1)
        better, worse = current.gather(1, pairs[rows]).unbind(1)
        divergence = functional.kl_div(
            current, initial[rows], reduction="batchmean", log_target=True
        )
        return anchor * divergence - functional.logsigmoid(better - worse).mean()

    return loss


def raw_scores(network: Network, inputs: Tensor) -> Tensor:
    """Return the last iteration's uncalibrated scores, in evaluation mode and with no gradients."""
    network.eval()
    with torch.no_grad():
        return torch.cat(
            [
                network.forward_dense(part).iteration_scores[-1]
                for part in inputs.split(SCORING_BATCH_ROWS)
            ]
        )


def fit(network: Network, phase: TrainingPhase, epochs: int) -> LearningCurve:
    """Train for up to `epochs`, with early stopping, and return the learning curve.

    The network ends with the running average of its weights that had the lowest validation loss.
    """

    def validation_loss(model: Network) -> float:
        return float(
            phase.loss(raw_scores(model, phase.inputs[phase.validation]), phase.validation)
        )

    optimizer = torch.optim.AdamW(
        network.parameters(), phase.rate, weight_decay=WEIGHT_DECAY, fused=True
    )
    average = AveragedModel(network, multi_avg_fn=_update_average)
    training, validation = [], [validation_loss(network)]
    best_epoch, best_weights, console = 0, copy.deepcopy(network.state_dict()), Console(stderr=True)
    bar = track(
        range(epochs), phase.name, console=console, transient=True, disable=not console.is_terminal
    )
    for epoch in bar:
        training.append(_epoch(network, phase, optimizer, average))
        validation.append(validation_loss(average.module))
        if validation[-1] < validation[best_epoch] - MIN_GAIN:
            best_epoch, best_weights = epoch + 1, copy.deepcopy(average.module.state_dict())
        elif epoch + 1 - best_epoch >= PATIENCE:
            break
    network.load_state_dict(best_weights)
    network.eval()
    return LearningCurve(phase.name, training, validation, best_epoch)


def _epoch(
    network: Network,
    phase: TrainingPhase,
    optimizer: torch.optim.Optimizer,
    average: AveragedModel,
) -> float:
    """Train for one epoch, and return the mean loss.

    The loss covers every iteration, and half of the steps use a random top-k. A trained network can
    therefore be exported with another number of iterations or another top-k.
    """
    network.train()
    order = phase.training[torch.randperm(len(phase.training))]
    losses, experts = [], network.config.num_experts
    for rows in order.split(min(max(len(order) // 64, 32), 512)):
        draw = int(torch.randint(2 * experts, ()))
        result = network.forward_dense(phase.inputs[rows], draw + 1 if draw < experts else None)
        loss = torch.stack([phase.loss(raw, rows) for raw in result.iteration_scores]).mean()
        optimizer.zero_grad()
        (loss + BALANCE_LOSS_WEIGHT * imbalance(result)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        average.update_parameters(network)
        losses.append(loss.item())
    return sum(losses) / len(losses)


def _update_average(averages: list[Tensor], latest: list[Tensor], count: Tensor | int) -> None:
    with torch.no_grad():
        for average, new in zip(averages, latest, strict=True):
            average.lerp_(new, max(0.01, 9 / (10 + int(count))))


def calibrate(network: Network, phase: TrainingPhase, labels: Tensor) -> None:
    """Fit the temperature on the validation rows. It divides the logits, or scales the variance."""
    rows = phase.validation
    raw = raw_scores(network, phase.inputs[rows])
    if network.config.head == "classes":
        candidates = torch.logspace(-math.log10(4), math.log10(4), 121).tolist()
        network.temperature.fill_(
            min(candidates, key=lambda temperature: float(phase.loss(raw / temperature, rows)))
        )
    elif network.config.head == "continuous":
        errors = (labels[rows] - network.target[0]) / network.target[1] - raw[:, 0]
        network.temperature.fill_(float((errors**2 / variance(raw[:, 1])).mean()))
