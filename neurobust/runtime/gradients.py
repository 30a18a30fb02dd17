"""Support for gradients that are written out by hand."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`. Under torch's `once_differentiable`, `autograd.grad` would drop terms in silence."""

    @wraps(backward)
    def guarded(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("This model has no second derivatives. Take its gradient without create_graph.")
        return backward(*arguments)

    return guarded


def wanted(ctx: Any, count: int) -> list[bool]:
    """Whether this backward pass needs the gradients of a function's first tensors. An attack needs no weight's.

    torch can tell that only for a tensor that is not a leaf, so a leaf counts as wanted.
    """
    return [
        node is not None and (hasattr(node, "variable") or torch._C._will_engine_execute_node(node))
        for node, _ in ctx.next_functions[:count]
    ]
