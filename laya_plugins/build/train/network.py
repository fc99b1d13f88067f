"""The network: a router picks some experts once, and they refine the scores over some rounds."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from laya_plugins.build.train.config import NetworkConfig

DROPOUT = 0.1
SOFTENING = 0.05
"""Added under the experts' weights as they are normalised, so that those never jump."""

Experts = Callable[[Tensor], Tensor]


class Ramps(nn.Module):
    """Each output rises from 0 to 1 over one stretch of one input, and is 0 where that is missing.

    With several to a number, one layer can draw any threshold, as a tree does.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor
    heights: Tensor
    optional: Tensor

    def __init__(self, **tables: Tensor) -> None:
        super().__init__()
        for name, table in tables.items():
            self.register_buffer(name, table)
        self.width = len(self.columns) + len(self.optional)

    def forward(self, inputs: Tensor) -> Tensor:
        picked = inputs.index_select(1, self.columns)
        ramps = (((picked - self.starts) * self.slopes).clamp(0, 1) - 0.5) * self.heights
        ramps = torch.where(picked.isnan(), 0.0, ramps)
        if not len(self.optional):
            return ramps
        is_missing = inputs.index_select(1, self.optional).isnan().float()
        return torch.cat([ramps, is_missing], 1)


class Pass(NamedTuple):
    rounds: list[Tensor]
    """The raw scores after each."""
    shares: Tensor
    """`[rows, experts]`: the router's probabilities."""
    chosen: Tensor
    """`[rows, top_k]`."""


class Network(nn.Module):
    temperature: Tensor
    target: Tensor

    def __init__(self, ramps: Ramps, design: NetworkConfig) -> None:
        super().__init__()
        self.design, self.ramps = design, ramps
        width, experts, inner = design.width, design.num_experts, design.width // 2
        dropout = nn.Dropout(DROPOUT * (design.head == "classes"))  # a variance would learn it
        self.stem = nn.Sequential(nn.Linear(ramps.width, width), nn.ReLU(), dropout)
        self.router = nn.Linear(width, experts)
        self.feedback = nn.Linear(design.outputs, width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.down = nn.Parameter(torch.randn(experts, width, inner) / width**0.5)
        self.bias = nn.Parameter(torch.zeros(experts, 1, inner))
        self.up = nn.Parameter(torch.randn(experts, inner, width) / width)
        self.head = nn.Linear(width, design.outputs)
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("target", torch.tensor([0.0, 1.0]))  # a label's mean and spread

    def forward(self, inputs: Tensor) -> Tensor:
        """As it is exported: only the chosen experts are worked out."""
        return self.served(
            self.run(inputs, self.design.router_top_k, self._chosen_alone).rounds[-1]
        )

    def study(self, inputs: Tensor, top_k: int | None = None) -> Pass:
        """The same sums by way of every expert, which is faster to train."""
        return self.run(inputs, top_k or self.design.router_top_k, self._all_at_once)

    def run(self, inputs: Tensor, top_k: int, mix: Callable[[Tensor, Tensor], Experts]) -> Pass:
        state = self.stem(self.ramps(inputs))
        shares = self.router(state).softmax(1)
        # Weighed by its lead over the best that is left out, an expert counts for nothing at the
        # point where it is swapped for another. So no rounding can move a score by a step.
        if top_k < self.design.num_experts:
            best, chosen = shares.topk(top_k + 1, 1)
            weights, chosen = best[:, :top_k] - best[:, top_k:], chosen[:, :top_k]
        else:
            weights, chosen = shares.topk(top_k, 1)
        experts = mix(chosen, weights / (weights.sum(1, keepdim=True) + SOFTENING))
        rounds = [self.head(state)]
        for _ in range(self.design.num_iterations):
            last = rounds[-1].softmax(1) if self.design.head == "classes" else rounds[-1].tanh()
            state = state + experts(self.norm(state + self.feedback(last)))
            rounds.append(self.head(state))
        return Pass(rounds[1:], shares, chosen)

    def served(self, raw: Tensor) -> Tensor:
        """Calibrated logits; or a score; or a mean and a variance, in the label's units."""
        if self.design.head == "classes":
            return raw / self.temperature
        mean = raw[:, :1] * self.target[1] + self.target[0]
        if self.design.head == "score":
            return mean
        return torch.cat([mean, variance(raw[:, 1:]) * self.temperature * self.target[1] ** 2], 1)

    def _chosen_alone(self, chosen: Tensor, weights: Tensor) -> Experts:
        down, bias, up = self.down[chosen], self.bias[chosen], self.up[chosen]
        weights = weights[:, :, None, None]
        return lambda x: (((x[:, None, None] @ down + bias).relu() * weights) @ up).sum((1, 2))

    def _all_at_once(self, chosen: Tensor, weights: Tensor) -> Experts:
        every = torch.zeros(len(chosen), len(self.down)).scatter(1, chosen, weights)
        every = every.repeat_interleave(self.down.shape[2], 1)
        down, up = self.down.transpose(0, 1).flatten(1), self.up.flatten(0, 1)
        return lambda x: ((x @ down + self.bias.flatten()).relu() * every) @ up


def variance(raw: Tensor) -> Tensor:
    return functional.softplus(raw) + 1e-6


def imbalance(done: Pass) -> Tensor:
    """1 where each expert gets an equal share of the rows, and more the less equal they are."""
    experts = done.shares.shape[1]
    load = torch.bincount(done.chosen.flatten(), minlength=experts) / done.chosen.numel()
    return experts * (load * done.shares.mean(0)).sum()
