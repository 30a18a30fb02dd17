"""The arithmetic that `fit` uses unless it is told another."""

from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from neurobust.training.method import Method
from opl.akorn import AKOrN
from opl.simsiam import Backbone


def default_precision(model: Method, accelerator: Any) -> str:
    """bf16-mixed to train an AKOrN or a ResNet on a CUDA device with native bfloat16, and otherwise 32-true."""
    large = model.automatic_optimization and any(isinstance(part, Backbone) for part in model.modules())
    if getattr(model, "adversary", None) and any(isinstance(part, AKOrN) for part in model.modules()):
        return "32-true"  # in bfloat16 an AKOrN's input gradient is another one, so the attack would be weaker
    wanted = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    native = large and wanted and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16-mixed" if native else "32-true"
