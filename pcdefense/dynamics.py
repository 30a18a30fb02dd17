"""The dynamics of a predictive-coding chain: equations 3, 4 and 8 of the paper, with xi = 1 and times in units of tau.

Layer 0 is the image and the top layer is the label. Each layer predicts the one below it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Chain(NamedTuple):
    """M_i, W_i and b_i, which join layers i and i + 1."""

    prediction: Sequence[Tensor]
    correction: Sequence[Tensor]
    bias: Sequence[Tensor]


class State(NamedTuple):
    """Value nodes of every layer, and error nodes of all but the top, each (B, width)."""

    values: list[Tensor]
    errors: list[Tensor]


def at_rest(chain: Chain, image: Tensor, label: Tensor | None = None) -> State:
    """The state in which everything that is not given is 0."""
    values = [image, *(image.new_zeros(len(image), weight.shape[1]) for weight in chain.prediction)]
    errors = [torch.zeros_like(value) for value in values[:-1]]
    return State(values if label is None else [*values[:-1], label], errors)


def energy(state: State) -> Tensor:
    """E = sum_i |e_i|^2 / 2, for each image."""
    return torch.stack([error.square().sum(1) for error in state.errors]).sum(0) / 2


@torch.no_grad()
def stiffness(chain: Chain) -> float:
    """lambda = 1 + the largest eigenvalue of any M_i^T M_i. A step h is stable while h^2 lambda < 4 - 2 h."""
    return 1 + max(float(torch.linalg.eigvalsh(weight.T @ weight)[-1]) for weight in chain.prediction)


def divide(time: float, longest_step: float) -> tuple[int, float]:
    """The fewest equal steps that cover `time`, and their length."""
    count = math.ceil(time / longest_step - 1e-9)
    return count, time / max(count, 1)


def run(chain: Chain, state: State, count: int, h: float, *, free_image: bool, free_label: bool) -> State:
    """Takes `count` semi-implicit steps: first every error, then every free value with the new errors.

    e_i += h (v_i - M_i tanh v_{i+1} - b_i - e_i)
    v_i += h (-e_i + (W_{i-1} e_{i-1}) * tanh' v_i)
    """
    values, errors = list(state.values), list(state.errors)
    top = len(errors)
    for _ in range(count):
        rates = [value.tanh() for value in values[1:]]
        for i in range(top):
            errors[i] = errors[i].lerp(values[i] - F.linear(rates[i], chain.prediction[i], chain.bias[i]), h)
        for i in range(0 if free_image else 1, top + 1 if free_label else top):
            if i < top:
                values[i] = values[i].sub(errors[i], alpha=h)
            if i > 0:
                slope = 1 - rates[i - 1].square()
                values[i] = values[i].addcmul(F.linear(errors[i - 1], chain.correction[i - 1]), slope, value=h)
    return State(values, errors)
