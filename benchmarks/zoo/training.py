"""The networks inside the defences, trained for seconds on the bundled sample of MNIST."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.assets import MNIST_SAMPLE

# From the network, images, labels and the share of the training that is done.
Objective = Callable[[nn.Module, Tensor, Tensor, float], Tensor]


@cache
def digits(split: str) -> tuple[Tensor, Tensor]:
    """The images and labels of the bundled sample's "train" or "test" split."""
    with np.load(MNIST_SAMPLE) as arrays:
        return torch.from_numpy(arrays[f"{split}_x"])[:, None] / 255, torch.from_numpy(arrays[f"{split}_y"]).long()


def cross_entropy(net: nn.Module, images: Tensor, labels: Tensor, progress: float) -> Tensor:
    """The ordinary objective."""
    return F.cross_entropy(net(images), labels)


@dataclass(frozen=True)
class Networks:
    """Supplies a defence with trained networks.

    Args:
        steps: Length of each training.
        models: The folder of published weights. Without it, a defence for CIFAR-10 is built for MNIST.
        cache: A folder that keeps the trained weights.
    """

    steps: int
    models: Path | None = None
    cache: Path | None = None

    def trained(self, name: str, make: Callable[[], nn.Module], objective: Objective = cross_entropy) -> nn.Module:
        """The network that `make` returns, trained from a fixed seed, in eval mode."""
        file = self.cache and self.cache / f"{name}-{self.steps}.pt"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            net = make()
            if file and file.exists():
                net.load_state_dict(torch.load(file))
                return net.eval()
            self._fit(net, objective)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(net.state_dict(), file)
        return net.eval()

    @torch.enable_grad()
    def _fit(self, net: nn.Module, objective: Objective) -> None:
        images, labels = digits("train")
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, self.steps, pct_start=0.15)
        for step, batch in enumerate(torch.randint(len(images), (self.steps, 64))):
            objective(net, images[batch], labels[batch], step / self.steps).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
