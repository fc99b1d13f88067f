"""A mixture-of-experts network. A router picks experts once, and they refine scores iteratively."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from laya_plugins.build.train.config import NetworkConfig

DROPOUT = 0.1
WEIGHT_SMOOTHING = 0.05
"""Added to the denominator when the experts' weights are normalised, to keep them continuous."""

Experts = Callable[[Tensor], Tensor]


class Ramps(nn.Module):
    """A piecewise-linear encoding. Each output rises linearly over one interval of one input.

    The output is 0 if that input is missing. With several ramps for each number, one linear layer
    can represent any threshold, as a tree does.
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


class ForwardPass(NamedTuple):
    """The results of one forward pass."""

    iteration_scores: list[Tensor]
    """The raw scores after each iteration."""
    router_probabilities: Tensor
    """`[rows, experts]`: the router's probabilities."""
    chosen: Tensor
    """`[rows, top_k]`: the indices of the experts that the router chose."""


class Network(nn.Module):
    temperature: Tensor
    target: Tensor

    def __init__(self, ramps: Ramps, config: NetworkConfig) -> None:
        super().__init__()
        self.config, self.ramps = config, ramps
        width, experts, inner = config.width, config.num_experts, config.width // 2
        # Only classifiers use dropout, because a predicted variance would learn its noise.
        dropout = nn.Dropout(DROPOUT * (config.head == "classes"))
        self.stem = nn.Sequential(nn.Linear(ramps.width, width), nn.ReLU(), dropout)
        self.router = nn.Linear(width, experts)
        self.feedback = nn.Linear(config.outputs, width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.down = nn.Parameter(torch.randn(experts, width, inner) / width**0.5)
        self.bias = nn.Parameter(torch.zeros(experts, 1, inner))
        self.up = nn.Parameter(torch.randn(experts, inner, width) / width)
        self.head = nn.Linear(width, config.outputs)
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("target", torch.tensor([0.0, 1.0]))  # the label's mean and std

    def forward(self, inputs: Tensor) -> Tensor:
        """The pass that is exported to ONNX. It computes only the chosen experts."""
        return self.to_outputs(
            self.run(inputs, self.config.router_top_k, self._sparse_experts).iteration_scores[-1]
        )

    def forward_dense(self, inputs: Tensor, top_k: int | None = None) -> ForwardPass:
        """The pass for training. It computes every expert, which is faster, for the same result."""
        return self.run(inputs, top_k or self.config.router_top_k, self._dense_experts)

    def run(
        self, inputs: Tensor, top_k: int, mix: Callable[[Tensor, Tensor], Experts]
    ) -> ForwardPass:
        state = self.stem(self.ramps(inputs))
        router_probabilities = self.router(state).softmax(1)
        # An expert's weight is its lead over the best expert that was not chosen. The weight is
        # thus zero where one expert replaces another, so a rounding error cannot make a score jump.
        if top_k < self.config.num_experts:
            best, chosen = router_probabilities.topk(top_k + 1, 1)
            weights, chosen = best[:, :top_k] - best[:, top_k:], chosen[:, :top_k]
        else:
            weights, chosen = router_probabilities.topk(top_k, 1)
        experts = mix(chosen, weights / (weights.sum(1, keepdim=True) + WEIGHT_SMOOTHING))
        iteration_scores = [self.head(state)]
        for _ in range(self.config.num_iterations):
            last = (
                iteration_scores[-1].softmax(1)
                if self.config.head == "classes"
                else iteration_scores[-1].tanh()
            )
            state = state + experts(self.norm(state + self.feedback(last)))
            iteration_scores.append(self.head(state))
        return ForwardPass(iteration_scores[1:], router_probabilities, chosen)

    def to_outputs(self, raw: Tensor) -> Tensor:
        """Convert raw scores to the model's outputs.

        Depending on the head, these are calibrated logits, or else a score or a mean and a variance
        in the label's units.
        """
        if self.config.head == "classes":
            return raw / self.temperature
        mean = raw[:, :1] * self.target[1] + self.target[0]
        if self.config.head == "score":
            return mean
        return torch.cat([mean, variance(raw[:, 1:]) * self.temperature * self.target[1] ** 2], 1)

    def _sparse_experts(self, chosen: Tensor, weights: Tensor) -> Experts:
        down, bias, up = self.down[chosen], self.bias[chosen], self.up[chosen]
        weights = weights[:, :, None, None]
        return lambda x: (((x[:, None, None] @ down + bias).relu() * weights) @ up).sum((1, 2))

    def _dense_experts(self, chosen: Tensor, weights: Tensor) -> Experts:
        dense_weights = torch.zeros(len(chosen), len(self.down)).scatter(1, chosen, weights)
        dense_weights = dense_weights.repeat_interleave(self.down.shape[2], 1)
        down, up = self.down.transpose(0, 1).flatten(1), self.up.flatten(0, 1)
        return lambda x: ((x @ down + self.bias.flatten()).relu() * dense_weights) @ up


def variance(raw: Tensor) -> Tensor:
    """Map a raw output to a positive variance."""
    return functional.softplus(raw) + 1e-6


def imbalance(result: ForwardPass) -> Tensor:
    """The load-balancing loss: 1 if all experts get equal shares of the rows, otherwise more."""
    experts = result.router_probabilities.shape[1]
    load = torch.bincount(result.chosen.flatten(), minlength=experts) / result.chosen.numel()
    return experts * (load * result.router_probabilities.mean(0)).sum()
