"""The dynamics of a predictive-coding chain: equations 3, 4 and 8 of the paper, with xi = 1 and times in units of tau.

Layer 0 is the image and the top layer is the label. Each layer predicts the one below it. The nodes of all layers lie
in one (nodes, B) tensor, so that only the matrix products of a step are made layer by layer.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class State(NamedTuple):
    """Value nodes of every layer, and error nodes of all but the top, each (nodes, B)."""

    values: Tensor
    errors: Tensor


class Phase(NamedTuple):
    """Equal steps of length `h`, with the image and the label each free or clamped."""

    steps: int
    h: float
    free_image: bool = False
    free_label: bool = True


class Chain:
    """M_i, W_i and b_i, which join layers i and i + 1."""

    def __init__(self, prediction: Sequence[Tensor], correction: Sequence[Tensor], bias: Sequence[Tensor]) -> None:
        self.prediction, self.correction = [m.detach() for m in prediction], [w.detach() for w in correction]
        self.bias = torch.cat([b.detach() for b in bias])[:, None]
        self.widths = [*map(len, self.prediction), self.prediction[-1].shape[1]]

    def at_rest(self, image: Tensor, label: Tensor | None = None) -> State:
        """The state in which everything that is not given is 0. What is given is (B, width)."""
        top = image.new_zeros(len(image), self.widths[-1]) if label is None else label
        values = torch.cat([image.T, image.new_zeros(sum(self.widths[1:-1]), len(image)), top.T])
        return State(values, image.new_zeros(len(self.bias), len(image)))

    def layers(self, nodes: Tensor) -> list[Tensor]:
        """Values or errors by layer, each (B, width)."""
        ends = accumulate(self.widths)
        return [nodes[end - width : end].T for end, width in zip(ends, self.widths, strict=True) if end <= len(nodes)]


def energy(errors: Tensor) -> Tensor:
    """E = sum_i |e_i|^2 / 2, for each image."""
    return errors.square().sum(0) / 2


def stiffness(chain: Chain) -> float:
    """lambda = 1 + the largest eigenvalue of any M_i^T M_i. A step h is stable while h^2 lambda < 4 - 2 h."""
    return 1 + max(float(torch.linalg.eigvalsh(weight.T @ weight)[-1]) for weight in chain.prediction)


def divide(time: float, longest_step: float) -> tuple[int, float]:
    """The fewest equal steps that cover `time`, and their length."""
    count = math.ceil(time / longest_step - 1e-9)
    return count, time / max(count, 1)


def run(chain: Chain, state: State, phase: Phase) -> State:
    """Takes semi-implicit steps: first every error, then every free value with the new errors.

    e_i += h (v_i - M_i tanh v_{i+1} - b_i - e_i)
    v_i += h (-e_i + (W_{i-1} e_{i-1}) * tanh' v_i)

    The result can be differentiated once, in the state.
    """
    if torch.is_grad_enabled() and (state.values.requires_grad or state.errors.requires_grad):
        return State(*_Steps.apply(*state, chain, phase))
    return _forward(chain, state, phase)


class _Nodes:
    """A copy of a state, or of its gradient, to step in place, with the views and the scratch space that steps need."""

    def __init__(self, chain: Chain, state: State, phase: Phase) -> None:
        self.state = State(*(nodes.clone(memory_format=torch.contiguous_format) for nodes in state))
        values, self.errors = self.state
        image, label = chain.widths[0], len(self.errors)
        self.predicted, self.predicting = values[:label], values[image:]
        first = 0 if phase.free_image else image
        self.free_values, self.free_errors = values[first:label], self.errors[first:]
        self.rates, self.drive = torch.empty_like(self.predicting), torch.empty_like(self.predicting)
        self.held = None if phase.free_label else self.drive[label - image :]
        below, above = chain.widths[:-1], chain.widths[1:]
        parts = self.errors.split(below), self.rates.split(above), self.drive.split(above)
        self.layers = list(zip(chain.prediction, chain.correction, *parts, strict=True))

    def hold_label(self) -> None:
        if self.held is not None:
            self.held.zero_()


def _times_slope(drive: Tensor, rates: Tensor, out: Tensor) -> None:
    """out = drive * (1 - rates^2)."""
    torch.ops.aten.tanh_backward.grad_input(drive, rates, grad_input=out)


def _forward(chain: Chain, state: State, phase: Phase, tape: list[tuple[Tensor, Tensor]] | None = None) -> State:
    nodes, h = _Nodes(chain, state, phase), phase.h
    for _ in range(phase.steps):
        torch.tanh(nodes.predicting, out=nodes.rates)
        nodes.errors.lerp_(nodes.predicted, h).sub_(chain.bias, alpha=h)
        for prediction, correction, errors, rates, drive in nodes.layers:
            torch.mm(correction, errors.addmm_(prediction, rates, alpha=-h), out=drive)
        nodes.hold_label()
        if tape is not None:
            tape.append((nodes.rates.clone(), nodes.drive * nodes.rates))
        _times_slope(nodes.drive, nodes.rates, out=nodes.drive)
        nodes.predicting.add_(nodes.drive, alpha=h)
        nodes.free_values.sub_(nodes.free_errors, alpha=h)
    return nodes.state


class _Steps(torch.autograd.Function):
    """The same steps with their exact adjoint, which needs two tensors a step and no graph."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, errors: Tensor, chain: Chain, phase: Phase) -> tuple[Tensor, ...]:
        ctx.chain, ctx.phase = chain, phase
        tape: list[tuple[Tensor, Tensor]] = []
        state = _forward(chain, State(values, errors), phase, tape)
        ctx.save_for_backward(*(tensor for step in tape for tensor in step))
        return tuple(state)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, values: Tensor, errors: Tensor) -> tuple[Tensor | None, ...]:
        nodes, h, tape = _Nodes(ctx.chain, State(values, errors), ctx.phase), ctx.phase.h, ctx.saved_tensors
        for rates, bent in zip(tape[-2::-2], tape[::-2], strict=True):
            nodes.free_errors.sub_(nodes.free_values, alpha=h)
            _times_slope(nodes.predicting, rates, out=nodes.drive)
            nodes.hold_label()
            torch.mul(nodes.predicting, bent, out=nodes.rates)
            for prediction, correction, error_part, rate_part, drive in nodes.layers:
                error_part.addmm_(correction.T, drive, alpha=h)
                rate_part.addmm_(prediction.T, error_part, beta=2)
            _times_slope(nodes.rates, rates, out=nodes.rates)
            nodes.predicting.sub_(nodes.rates, alpha=h)
            nodes.predicted.add_(nodes.errors, alpha=h)
            nodes.errors.mul_(1 - h)
        return *nodes.state, None, None
