"""Reads a model's last feature map, from which most classifiers average their logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from neurobust.inspection.calls import in_custom_function, tensors_in
from neurobust.runtime.devices import uncompiled


class _Watching(TorchFunctionMode):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.maps = count, list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in () if in_custom_function() else tensors_in(args[:1]):
            if each.ndim == 4 and len(each) == self.count and min(each.shape[1:]) > 3 and each.is_floating_point():
                self.maps[:] = [each]
        return func(*args, **(kwargs or {}))


def with_last_map(
    function: Callable[[Tensor], Tensor], images: Tensor, size: tuple[int, ...]
) -> tuple[Tensor, Tensor | None]:
    """The logits, and the last map of at least 4 x 4 positions that the model used, averaged down to this size."""
    with torch.no_grad(), uncompiled(), _Watching(len(images)) as watching:
        logits = function(images)
    return logits, F.adaptive_avg_pool2d(watching.maps[0].float(), (size[0], size[1])) if watching.maps else None
