"""Pictures of an AKOrN's dynamics, from any validation."""

import json
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from neurobust.callbacks.batches import ImageCallback
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, recorded
from neurobust.storage.files import new_folder, replacing
from opl import pictures
from opl.akorn import AKOrN
from opl.dynamics import trace


def _network_of(model: Any) -> AKOrN:
    """The AKOrN that classifies, or that fine-tuning will start from."""
    holder = getattr(model, "kept_encoder", model) if getattr(model, "use_ema", True) else model.learner
    for part in holder.modules():
        if isinstance(part, AKOrN):
            return part
    raise InputError(f"Pictures of the dynamics need an AKOrN, and this {type(model).__name__} has none.")


class DynamicsPictures(ImageCallback):
    """Draws phases, energy and divergence on the first validation or test images, into a new folder `dynamics`.

    Args:
        images: How many images the curves cover. The phases are those of the first.
        every_n_epochs: In fit, draw after every this many epochs.
        seed: Fixes the random states.
    """

    @recorded
    def __init__(self, images: int = 16, every_n_epochs: int = 50, seed: int = 0) -> None:
        at_least(1, images=images, every_n_epochs=every_n_epochs)
        self.images, self.every_n_epochs, self.seed = images, every_n_epochs, seed

    def check(self, model: LightningModule, fitting: bool = False) -> None:
        _network_of(model)

    def use(self, trainer: Trainer, model: LightningModule, images: Tensor, labels: Tensor) -> None:
        name = f"dynamics-step-{trainer.global_step}" if trainer.state.fn == TrainerFn.FITTING else "dynamics"
        wanted = Path(trainer.log_dir or trainer.default_root_dir, name)  # every rank must ask
        if trainer.is_global_zero:
            dynamics, folder = trace(_network_of(model), images, seed=self.seed), new_folder(wanted)
            pictures.save(dynamics, folder)
            with replacing(folder / "dynamics.json") as file:
                file.write(json.dumps(dynamics.figures(), indent=1).encode())
            print(f"\nPictures: {folder}")
