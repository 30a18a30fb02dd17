"""Muon (Jordan et al., 2024) for convolutions, with Adam for all other weights."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from neurobust.errors import InputError
from neurobust.runtime.products import at_full_rate

_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.999
_QUINTIC = (3.4445, -4.775, 2.0315)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which keep the singular vectors and bring the singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    with at_full_rate(matrix, len(matrix) * matrix.numel()):
        return _newton_schulz(_newton_schulz(matrix / matrix.norm().clamp_min(1e-12), 2), 3)


def _newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Repeats x <- (a + b G + c G^2) x, with G = x x^T.

    The steps act on G, which is much smaller than a wide x. Rounding would grow large over more than three of them.
    """
    a, b, c = _QUINTIC
    gram, identity, factors = x @ x.T, torch.eye(len(x), dtype=x.dtype, device=x.device), list[Tensor]()
    for _ in range(steps):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(identity.add(gram, alpha=b / a).addmm_(gram, gram, beta=a, alpha=c))
    return reduce(torch.mm, reversed(factors)) @ x


class Muon(Optimizer):
    """Moves each convolution along its orthogonalised Nesterov momentum, as a matrix with a row for each filter.

    Weight decay is decoupled, and shrinks only the convolutions. `torch.optim.Muon` takes only matrices, and works in
    bfloat16, which most CPUs emulate.
    """

    def __init__(self, weights: Iterable[Tensor], learning_rate: float, weight_decay: float = 0.0) -> None:
        super().__init__(weights, {"lr": learning_rate, "weight_decay": weight_decay})
        if any(weight.dtype == torch.float16 for weight in self.param_groups[0]["params"]):
            raise InputError("Muon's arithmetic underflows in float16 weights. Use a mixed precision.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
                        self._move(weight, weight.grad, group["lr"], group["weight_decay"])
        return loss

    def _move(self, weight: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        state, convolution = self.state[weight], weight.ndim > 2
        if not state:
            state["mean"] = torch.zeros_like(weight)
            state.update({} if convolution else {"squares": torch.zeros_like(weight), "step": 0})
        mean = state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        if convolution:
            direction = orthogonalised(gradient.lerp(mean, _MOMENTUM).flatten(1))
            weight.mul_(1 - rate * decay).sub_(direction.reshape_as(weight), alpha=rate)
            return
        state["step"] += 1
        squares = state["squares"].lerp_(gradient.square(), 1 - _SQUARES_MOMENTUM)
        scale = (squares / (1 - _SQUARES_MOMENTUM ** state["step"])).sqrt_().add_(1e-8)
        weight.addcdiv_(mean, scale, value=-rate / (1 - _MOMENTUM ** state["step"]))
