"""Defences that iterate or optimise at inference time."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from public_models import small_cnn
from torch import Tensor, nn

from zoo.training import Networks


class AntiAdversary(nn.Module):
    """The anti-adversary layer (Alfarra et al. 2022): sign steps that raise the confidence of the first answer."""

    def __init__(self, model: nn.Module, k: int = 2, alpha: float = 0.15) -> None:
        super().__init__()
        self.model, self.k, self.alpha = model, k, alpha

    def anti_adversary(self, x: Tensor) -> Tensor:
        """The change that is added to the images."""
        with torch.no_grad():
            pseudo_labels = self.model(x).argmax(1)
        delta = torch.zeros_like(x, requires_grad=True)
        with torch.enable_grad():
            for _ in range(self.k):
                loss = F.cross_entropy(self.model(x + delta), pseudo_labels, reduction="sum")
                delta.data -= self.alpha * torch.autograd.grad(loss, delta)[0].sign()
        return delta.detach()

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x + self.anti_adversary(x.detach()))


def anti_adversary(networks: Networks) -> nn.Module:
    """Around the ordinary CNN."""
    return AntiAdversary(networks.trained("cnn", small_cnn))


class Tent(nn.Module):
    """Tent (Wang et al. 2021): fits BatchNorm to each batch by lowering the entropy, and is reset as in Dent."""

    def __init__(self, model: nn.Module, steps: int = 6, lr: float = 0.05) -> None:
        super().__init__()
        self.model, self.steps, self.lr = model.requires_grad_(False), steps, lr
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(True)
                module.track_running_stats, module.running_mean, module.running_var = False, None, None
        self.initial_state = deepcopy(model.state_dict())

    @torch.enable_grad()
    def adapt(self, x: Tensor) -> None:
        """Starts again from the trained weights, and fits BatchNorm's scales and shifts."""
        self.model.load_state_dict(self.initial_state)
        norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]
        optimizer = torch.optim.Adam([p for norm in norms for p in norm.parameters()], self.lr)
        for _ in range(self.steps):
            optimizer.zero_grad()
            logits = self.model(x)
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
            entropy.mean().backward()
            optimizer.step()

    def forward(self, x: Tensor) -> Tensor:
        self.adapt(x.detach())
        return self.model(x)


def tent(networks: Networks) -> nn.Module:
    """Around a CNN with BatchNorm after each convolution."""
    return Tent(
        networks.trained("batch-norm", lambda: small_cnn().insert(3, nn.BatchNorm2d(32)).insert(1, nn.BatchNorm2d(16)))
    )


def _denoiser(networks: Networks) -> nn.Module:
    def make() -> nn.Module:
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 128), nn.ELU(), nn.Linear(128, 784), nn.Unflatten(1, (1, 28, 28))
        )

    def denoising(net: nn.Module, images: Tensor, labels: Tensor, progress: float) -> Tensor:
        return F.binary_cross_entropy_with_logits(net(images + 0.4 * torch.randn_like(images)), images)

    return nn.Sequential(networks.trained("denoiser", make, denoising), nn.Sigmoid()).requires_grad_(False)


class AdamPurifier(nn.Module):
    """Runs Adam on the image to lower an autoencoder's reconstruction error, after Hwang et al. (2019)."""

    def __init__(self, autoencoder: nn.Module, classifier: nn.Module, steps: int = 10, lr: float = 0.03) -> None:
        super().__init__()
        self.autoencoder, self.classifier, self.steps, self.lr = autoencoder, classifier, steps, lr

    def error(self, x: Tensor) -> Tensor:
        """The squared reconstruction error, summed over the batch."""
        return F.mse_loss(self.autoencoder(x), x, reduction="sum")

    def purify(self, x: Tensor) -> Tensor:
        """The images after the optimisation."""
        purified = nn.Parameter(x.detach().clone())
        optimizer = torch.optim.Adam([purified], lr=self.lr)
        for _ in range(self.steps):
            with torch.enable_grad():
                optimizer.zero_grad()
                self.error(purified).backward()
            optimizer.step()
            with torch.no_grad():
                purified.clamp_(0, 1)
        return purified.detach()

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.purify(x))


def adam_purifier(networks: Networks) -> nn.Module:
    """A denoising autoencoder's purifier before the ordinary CNN."""
    return AdamPurifier(_denoiser(networks), networks.trained("cnn", small_cnn))


class RecurrentDenoiser(nn.Module):
    """Lets the image settle under a denoiser and the clean pixels' own pull to black and white."""

    def __init__(self, denoiser: nn.Module, classifier: nn.Module, steps: int = 12) -> None:
        super().__init__()
        self.denoiser, self.classifier, self.steps = denoiser, classifier, steps

    def step(self, state: Tensor) -> Tensor:
        """One update of the image."""
        return state + 0.2 * (self.denoiser(state) - state) - 0.15 * torch.sin(2 * torch.pi * state)

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.steps):
            x = self.step(x)
        return self.classifier(x)


def recurrent_denoiser(networks: Networks) -> nn.Module:
    """A loop that autograd can follow, before the ordinary CNN."""
    return RecurrentDenoiser(_denoiser(networks), networks.trained("cnn", small_cnn))
