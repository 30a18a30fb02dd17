"""The dynamics of a predictive-coding chain: equations 3, 4 and 8 of the paper, with xi = 1 and times in units of tau.

Layer 0 is the image and the top layer is the label. Each layer predicts the one below it.

The pixels are never stepped. Their equations are linear, so with x the given image less b_0, they keep the form

    v_0 = b_0 + s x + M_0 rho,    e_0 = a x + M_0 eta,

where s and a are numbers, and rho and eta are as wide as layer 1. These two follow the same equations with the identity
for M_0, and layer 1 is driven by W_0 e_0 = a W_0 x + (W_0 M_0) eta. They stand in for layer 0 below.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neurobust.errors import InputError
from neurobust.runtime.gradients import first_order

_MANY_NODES = 8192


class Phase(NamedTuple):
    """Equal steps of length `h`, with the image and the label each free or clamped."""

    steps: int
    h: float
    free_image: bool = False
    free_label: bool = True


class State(NamedTuple):
    """All layers lie in one tensor, so that only the matrix products of a step are made layer by layer.

    Attributes:
        values: Value nodes of every layer, (nodes, B).
        errors: Error nodes of all but the top.
        seen: W_0 x, (width of layer 1, B).
        given: x, (B, pixels).
        shares: s and a.
    """

    values: Tensor
    errors: Tensor
    seen: Tensor
    given: Tensor
    shares: tuple[float, float] = (1.0, 0.0)


class Chain:
    """M_i, W_i and b_i, which join layers i and i + 1.

    Attributes:
        stiffness: lambda = 1 + the largest eigenvalue of any W_i M_i. A step h is stable while h^2 lambda < 4 - 2 h.
    """

    def __init__(self, prediction: Sequence[Tensor], correction: Sequence[Tensor], bias: Sequence[Tensor]) -> None:
        self.prediction, self.correction = [m.detach() for m in prediction], [w.detach() for w in correction]
        self.widths = [self.prediction[0].shape[1], *(m.shape[1] for m in self.prediction)]
        self.image_bias = bias[0].detach()
        self.bias = torch.cat([bias[0].new_zeros(self.widths[0]), *bias[1:]]).detach()[:, None]
        loops = [w @ m for w, m in zip(self.correction, self.prediction, strict=True)]
        self.first_loop = loops[0]
        parts = [(self.prediction[0] - self.correction[0].T).abs().max(), *loops]
        # One copy to the host is one wait for a GPU, and Apple's has no kernel for eigenvalues.
        mismatch, *flat = torch.cat([part.flatten() for part in parts]).cpu().split([part.numel() for part in parts])
        if not (mismatch < 1e-4 and all(loop.isfinite().all() for loop in flat)):
            raise InputError(
                "This PCnet's first correction weights are not its prediction weights transposed, or its weights are "
                "not finite. If its training diverged, lower the learning rate."
            )
        squares = (values.view(loop.shape) for values, loop in zip(flat, loops, strict=True))
        self.stiffness = 1 + max(float(torch.linalg.eigvalsh(square)[-1]) for square in squares)

    def at_rest(self, pixels: Tensor, label: Tensor | None = None) -> State:
        """The state in which everything that is not given is 0. What is given is (B, width)."""
        given, errors = pixels - self.image_bias, pixels.new_zeros(len(self.bias), len(pixels))
        top = pixels.new_zeros(self.widths[-1], len(pixels)) if label is None else label.T
        return State(torch.cat([errors, top]), errors, self.correction[0] @ given.T, given)

    def layers(self, nodes: Tensor) -> list[Tensor]:
        """Values or errors by layer, each (B, width), with the stand-in first."""
        ends = accumulate(self.widths)
        return [nodes[end - width : end].T for end, width in zip(ends, self.widths, strict=True) if end <= len(nodes)]

    def pixels(self, state: State) -> Tensor:
        """v_0."""
        return self.image_bias + self._in_pixels(state, state.values, state.shares[0])

    def errors(self, state: State) -> list[Tensor]:
        """Each e_i, that of the pixels first."""
        return [self._in_pixels(state, state.errors, state.shares[1]), *self.layers(state.errors)[1:]]

    def _in_pixels(self, state: State, nodes: Tensor, share: float) -> Tensor:
        return state.given.addmm(self.layers(nodes)[0], self.prediction[0].T, beta=share)


def energy(errors: Sequence[Tensor]) -> Tensor:
    """E = sum_i |e_i|^2 / 2, for each image."""
    return torch.stack([error.square().sum(1) for error in errors]).sum(0) / 2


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
    (value, error), shares = state.shares, []
    for _ in range(phase.steps):
        error += phase.h * (value - error)
        value -= phase.h * error * phase.free_image
        shares.append(error)
    recording = torch.is_grad_enabled() and any(nodes.requires_grad for nodes in state[:3])
    values, errors = (_Steps.apply if recording else _forward)(*state[:3], chain, phase, shares)
    return state._replace(values=values, errors=errors, shares=(value, error))


class _Nodes:
    """A copy of the nodes, or of their gradient, to step in place, with the views and scratch space that steps need."""

    def __init__(self, values: Tensor, errors: Tensor, chain: Chain, phase: Phase) -> None:
        self.values, self.errors = (nodes.clone(memory_format=torch.contiguous_format) for nodes in (values, errors))
        image, label = chain.widths[0], len(errors)
        self.predicted, self.predicting = self.values[:label], self.values[image:]
        first = 0 if phase.free_image else image
        self.free_values, self.free_errors = self.values[first:label], self.errors[first:]
        self.rates, self.drive = torch.empty_like(self.predicting), torch.empty_like(self.predicting)
        self._held = None if phase.free_label else self.drive[label - image :]
        below, above = chain.widths[:-1], chain.widths[1:]
        parts = self.errors.split(below), self.rates.split(above), self.drive.split(above)
        self.first = [part[0] for part in parts]
        self.upper = list(zip(chain.prediction, chain.correction, *parts, strict=True))[1:]

    def hold_label(self) -> None:
        if self._held is not None:
            self._held.zero_()


def _tanh(values: Tensor, out: Tensor) -> None:
    if values.is_cpu and values.numel() > _MANY_NODES:  # these four passes take under half as long as MKL's tanh
        torch.add(values, values, out=out).sigmoid_().sub_(0.5).add_(out)
    else:
        torch.tanh(values, out=out)


def _times_slope(drive: Tensor, rates: Tensor, out: Tensor) -> None:
    """out = drive * (1 - rates^2)."""
    torch.ops.aten.tanh_backward.grad_input(drive, rates, grad_input=out)


def _forward(
    values: Tensor,
    errors: Tensor,
    seen: Tensor,
    chain: Chain,
    phase: Phase,
    shares: Sequence[float],
    tape: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    nodes, h = _Nodes(values, errors, chain, phase), phase.h
    for share in shares:
        _tanh(nodes.predicting, out=nodes.rates)
        nodes.errors.lerp_(nodes.predicted, h).sub_(chain.bias, alpha=h)
        error, rate, drive = nodes.first
        torch.addmm(seen, chain.first_loop, error.sub_(rate, alpha=h), beta=share, out=drive)
        for prediction, correction, error, rate, drive in nodes.upper:
            torch.mm(correction, error.addmm_(prediction, rate, alpha=-h), out=drive)
        nodes.hold_label()
        if tape is not None:
            tape += nodes.rates.clone(), nodes.drive * nodes.rates
        _times_slope(nodes.drive, nodes.rates, out=nodes.drive)
        nodes.predicting.add_(nodes.drive, alpha=h)
        nodes.free_values.sub_(nodes.free_errors, alpha=h)
    return nodes.values, nodes.errors


class _Steps(torch.autograd.Function):
    """The same steps with their exact adjoint, which needs two tensors a step and no graph."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, errors: Tensor, seen: Tensor, chain: Chain, phase: Phase, shares: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        ctx.settings, tape = (chain, phase, shares), list[Tensor]()
        result = _forward(values, errors, seen, chain, phase, shares, tape)
        ctx.save_for_backward(*tape)
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, values: Tensor, errors: Tensor) -> tuple[Tensor | None, ...]:
        (chain, phase, shares), tape = ctx.settings, ctx.saved_tensors
        nodes, h = _Nodes(values, errors, chain, phase), phase.h
        seen = torch.zeros_like(nodes.first[0])
        for share, rates, bent in zip(shares[::-1], tape[-2::-2], tape[::-2], strict=True):
            nodes.free_errors.sub_(nodes.free_values, alpha=h)
            _times_slope(nodes.predicting, rates, out=nodes.drive)
            nodes.hold_label()
            torch.mul(nodes.predicting, bent, out=nodes.rates)
            error, rate, drive = nodes.first
            seen.add_(drive, alpha=h * share)
            torch.add(error.addmm_(chain.first_loop.T, drive, alpha=h), rate, alpha=2, out=rate)
            for prediction, correction, error, rate, drive in nodes.upper:
                rate.addmm_(prediction.T, error.addmm_(correction.T, drive, alpha=h), beta=2)
            _times_slope(nodes.rates, rates, out=nodes.rates)
            nodes.predicting.sub_(nodes.rates, alpha=h)
            nodes.predicted.add_(nodes.errors, alpha=h)
            nodes.errors.mul_(1 - h)
        return nodes.values, nodes.errors, seen, None, None, None
