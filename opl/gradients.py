"""A guard for gradients that are written out by hand."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`. Under torch's `once_differentiable`, `autograd.grad` would drop terms in silence."""

    @wraps(backward)
    def guarded(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("AKOrN has no second derivatives. Take its gradient without create_graph.")
        return backward(*arguments)

    return guarded
