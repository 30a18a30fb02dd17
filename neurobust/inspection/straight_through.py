"""The gradient of BPDA."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.inspection.target import Target


def straight_through(target: Target) -> Target:
    """The same outputs, with BPDA's gradient."""

    def function(images: Tensor) -> Tensor:
        def reconnect(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            first = inputs[0] if inputs else None
            if isinstance(first, Tensor) and first.shape == images.shape and first.is_floating_point():
                return (first.detach() + (images - images.detach()), *inputs[1:])
            return None

        with ExitStack() as hooks:
            for module in list(target.model.modules())[not target.habits.differentiable :]:
                if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                    hooks.enter_context(module.register_forward_pre_hook(reconnect))
            return target.function(images if target.habits.differentiable else images.detach())

    return replace(target, function=function, differentiable=True)
