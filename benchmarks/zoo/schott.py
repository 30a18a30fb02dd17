"""Two MNIST defences of Schott et al. (2019), for the weights of bethgelab/AnalysisBySynthesis."""

from pathlib import Path

import torch
import torch.nn.functional as F
from public_models import restored
from torch import Tensor, nn


class BinaryCNN(nn.Module):
    """A CNN that sees each pixel as black or white."""

    def __init__(self) -> None:
        super().__init__()
        self.conv_0, self.bn_0 = nn.Conv2d(1, 20, 5), nn.BatchNorm2d(20)
        self.conv_1, self.bn_1 = nn.Conv2d(20, 70, 4, 2), nn.BatchNorm2d(70)
        self.conv_2, self.bn_2 = nn.Conv2d(70, 256, 3, 2), nn.BatchNorm2d(256)
        self.conv_3 = nn.Conv2d(256, 10, 5)

    def forward(self, x: Tensor) -> Tensor:
        x = (x >= 0.5).float()
        x = F.elu(self.bn_0(self.conv_0(x)))
        x = F.elu(self.bn_1(self.conv_1(x)))
        x = F.elu(self.bn_2(self.conv_2(x)))
        return self.conv_3(x).flatten(1)


def binary_cnn(path: Path) -> nn.Module:
    """The binary CNN with its authors' weights."""
    return restored(BinaryCNN(), path)


class Decoder(nn.Module):
    """Draws a digit of one class from eight latent values."""

    def __init__(self) -> None:
        super().__init__()
        self.conv_0, self.bn_0 = nn.ConvTranspose2d(8, 32, 4), nn.BatchNorm2d(32)
        self.conv_1, self.bn_1 = nn.ConvTranspose2d(32, 16, 5, 2), nn.BatchNorm2d(16)
        self.conv_2, self.bn_2 = nn.ConvTranspose2d(16, 16, 5, 2), nn.BatchNorm2d(16)
        self.conv_3 = nn.ConvTranspose2d(16, 1, 4)

    def forward(self, z: Tensor) -> Tensor:
        x = F.elu(self.bn_0(self.conv_0(z[..., None, None])))
        x = F.elu(self.bn_1(self.conv_1(x)))
        x = F.elu(self.bn_2(self.conv_2(x)))
        return torch.sigmoid(self.conv_3(x))


class AnalysisBySynthesis(nn.Module):
    """Scores each class by how well its decoder can redraw the image.

    Args:
        decoders: One for each class, trained.
        draws: Number of fixed latent draws, of which the best starts the search.
        steps: Adam steps from there.
    """

    def __init__(self, decoders: list[Decoder], draws: int = 8000, steps: int = 49) -> None:
        super().__init__()
        self.decoders, self.steps = nn.ModuleList(decoders).eval().requires_grad_(False), steps
        latents = torch.randn(draws, 8, generator=torch.Generator().manual_seed(0))
        drawings = torch.stack([torch.cat([decoder(z).flatten(1) for z in latents.split(100)]) for decoder in decoders])
        self.latents = nn.Buffer(latents, persistent=False)
        self.drawings = nn.Buffer(drawings, persistent=False)
        self.offsets = nn.Buffer(drawings.norm(dim=2).square() + latents.square().sum(1) / 2, persistent=False)

    def energy(self, x: Tensor, z: Tensor) -> Tensor:
        """The negative evidence lower bound per pixel, as classes x images."""
        redrawn = torch.stack([decoder(latent) for decoder, latent in zip(self.decoders, z, strict=True)])
        return ((x - redrawn).square().sum((2, 3, 4)) + z.square().sum(2) / 2) / 784

    def forward(self, x: Tensor) -> Tensor:
        x = x.detach()
        nearest = (self.offsets[:, :, None] - 2 * self.drawings @ x.flatten(1).T).argmin(1)
        z = self.latents[nearest].requires_grad_()
        optimizer = torch.optim.Adam([z], lr=0.05)
        with torch.enable_grad():
            for _ in range(self.steps):
                optimizer.zero_grad()
                self.energy(x, z).sum().backward()
                optimizer.step()
                z.data *= (5 / z.data.norm(dim=2, keepdim=True)).clamp(max=1)
        return -self.energy(x, z).detach().T


def analysis_by_synthesis(path: Path) -> nn.Module:
    """Analysis by synthesis with its authors' decoders."""
    weights, decoders = torch.load(path, map_location="cpu"), [Decoder() for _ in range(10)]
    for label, decoder in enumerate(decoders):
        prefix = f"{label}.Decoder."
        decoder.load_state_dict({k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)})
    return AnalysisBySynthesis(decoders).eval()
