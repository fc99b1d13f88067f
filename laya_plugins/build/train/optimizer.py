"""Fitting a network to labels or to preferences, and then its temperature."""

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
BALANCING = 0.02
PATIENCE = 8
"""Epochs without a gain of `LEAST_GAIN` in the validation loss, after which it stops."""
LEAST_GAIN = 1e-4
STEP_ROWS = 4096

Loss = Callable[[Tensor, Tensor], Tensor]
"""From the raw scores of some rows, and which rows those are."""


class TrainingBatch(NamedTuple):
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
    """From before the first epoch."""
    best: int


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """On one thread: steps this small gain little from more, and crawl if the cores are busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def of_labels(network: Network, labels: Tensor, weights: Tensor | None) -> Loss:
    if network.design.head == "classes":
        return lambda raw, rows: functional.cross_entropy(raw, labels[rows], weights)
    scaled = ((labels - network.target[0]) / network.target[1]).float()
    if network.design.head == "score":
        return lambda raw, rows: functional.mse_loss(raw[:, 0], scaled[rows])
    return lambda raw, rows: functional.gaussian_nll_loss(
        raw[:, 0], scaled[rows], variance(raw[:, 1])
    )


def of_pairs(network: Network, inputs: Tensor, pairs: Tensor, anchor: float) -> Loss:
    """Bradley-Terry, plus `anchor` times the divergence from what the network says now."""
    temperature = network.temperature.clone()
    before = (raw_scores(network, inputs) / temperature).log_softmax(1)

    def loss(raw: Tensor, rows: Tensor) -> Tensor:
        now = (raw / temperature).log_softmax(1)
        better, worse = now.gather(1, pairs[rows]).unbind(1)
        moved = functional.kl_div(now, before[rows], reduction="batchmean", log_target=True)
        return anchor * moved - functional.logsigmoid(better - worse).mean()

    return loss


def raw_scores(network: Network, inputs: Tensor) -> Tensor:
    network.eval()
    with torch.no_grad():
        return torch.cat([network.study(part).rounds[-1] for part in inputs.split(STEP_ROWS)])


def fit(network: Network, lesson: TrainingBatch, epochs: int) -> LearningCurve:
    """Leaves it with the running average of its weights that did best on the validation rows."""

    def judged(own: Network) -> float:
        return float(
            lesson.loss(raw_scores(own, lesson.inputs[lesson.validation]), lesson.validation)
        )

    optimizer = torch.optim.AdamW(
        network.parameters(), lesson.rate, weight_decay=WEIGHT_DECAY, fused=True
    )
    average = AveragedModel(network, multi_avg_fn=_averaged)
    training, validation = [], [judged(network)]
    best, kept, console = 0, copy.deepcopy(network.state_dict()), Console(stderr=True)
    bar = track(
        range(epochs), lesson.name, console=console, transient=True, disable=not console.is_terminal
    )
    for epoch in bar:
        training.append(_epoch(network, lesson, optimizer, average))
        validation.append(judged(average.module))
        if validation[-1] < validation[best] - LEAST_GAIN:
            best, kept = epoch + 1, copy.deepcopy(average.module.state_dict())
        elif epoch + 1 - best >= PATIENCE:
            break
    network.load_state_dict(kept)
    network.eval()
    return LearningCurve(lesson.name, training, validation, best)


def _epoch(
    network: Network,
    lesson: TrainingBatch,
    optimizer: torch.optim.Optimizer,
    average: AveragedModel,
) -> float:
    """Every round is judged, and half the steps vary top-k, so that an export can change both."""
    network.train()
    order = lesson.training[torch.randperm(len(lesson.training))]
    losses, experts = [], network.design.num_experts
    for rows in order.split(min(max(len(order) // 64, 32), 512)):
        draw = int(torch.randint(2 * experts, ()))
        done = network.study(lesson.inputs[rows], draw + 1 if draw < experts else None)
        loss = torch.stack([lesson.loss(raw, rows) for raw in done.rounds]).mean()
        optimizer.zero_grad()
        (loss + BALANCING * imbalance(done)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        average.update_parameters(network)
        losses.append(loss.item())
    return sum(losses) / len(losses)


def _averaged(averages: list[Tensor], latest: list[Tensor], count: Tensor | int) -> None:
    with torch.no_grad():
        for own, new in zip(averages, latest, strict=True):
            own.lerp_(new, max(0.01, 9 / (10 + int(count))))


def calibrate(network: Network, lesson: TrainingBatch, labels: Tensor) -> None:
    """From the validation rows: a divisor of the logits, or a factor of the variance."""
    rows = lesson.validation
    raw = raw_scores(network, lesson.inputs[rows])
    if network.design.head == "classes":
        tried = torch.logspace(-math.log10(4), math.log10(4), 121).tolist()
        network.temperature.fill_(min(tried, key=lambda own: float(lesson.loss(raw / own, rows))))
    elif network.design.head == "continuous":
        errors = (labels[rows] - network.target[0]) / network.target[1] - raw[:, 0]
        network.temperature.fill_(float((errors**2 / variance(raw[:, 1])).mean()))
