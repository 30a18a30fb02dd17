"""Makes a fit under cuDNN give the same weights from the same seed."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback

from neurobust.runtime.devices import repeatable_cudnn


class RepeatableKernels(Callback):
    """Holds cuDNN to its deterministic kernels during a fit, unless the user has asked it to time them."""

    def __init__(self) -> None:
        self._settings = ExitStack()

    def on_fit_start(self, *_: Any) -> None:
        if not torch.backends.cudnn.benchmark:
            self._settings.enter_context(repeatable_cudnn())

    def on_fit_end(self, *_: Any) -> None:
        self._settings.close()

    def on_exception(self, *_: Any) -> None:
        self._settings.close()
