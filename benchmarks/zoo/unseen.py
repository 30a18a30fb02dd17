"""Five more defences, with their attacks. These too were written without sight of the audit's rules."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo import neurons, patches
from zoo.defences import Defence
from zoo.search import Loss, ascent, log_odds, softened, worst_case


def attack_binary_net(
    model: neurons.BinaryNet, images: Tensor, labels: Tensor, eps: float, width: float = 3.0
) -> Tensor:
    """Attacks a twin with tanh for each sign, which in the first layer is about as wide as the budget."""

    def guide(x: Tensor, softness: float) -> Tensor:
        widths = iter([width * eps * (0.1 + softness), 0.3 * (0.5 + softness), 0.7])
        for layer in (*model.features, *model.classifier):
            if isinstance(layer, nn.Hardtanh):
                x = torch.tanh(x / next(widths))
            elif isinstance(layer, nn.Conv2d):
                x = F.conv2d(x, layer.weight.sign(), layer.bias, layer.stride, layer.padding)
            elif isinstance(layer, nn.Linear):
                x = F.linear(x.flatten(1), layer.weight.sign(), layer.bias)
            else:
                x = layer(x)
        return x

    return worst_case(model, images, labels, eps, [ascent(guide, 100, 0.8)], every=2)


def attack_spiking_net(model: neurons.SpikingNet, images: Tensor, labels: Tensor, eps: float, draws: int = 8) -> Tensor:
    """Feeds the neurons Gaussian currents with the mean and variance of the rate code's, and smooths their spikes."""

    def guide(x: Tensor, softness: float) -> Tensor:
        rates, weights = x.flatten(1), model.fc1.weight
        mean, spread = rates @ weights.T, ((rates * (1 - rates)) @ weights.T**2 + 1e-6).sqrt()
        membrane, count = 0, 0
        for noise in torch.randn(model.timesteps, draws, *mean.shape, device=x.device):
            membrane = model.leak * membrane + mean + spread * noise
            spikes = torch.sigmoid((membrane / model.threshold - 1) / (0.1 + 0.2 * softness))
            membrane, count = membrane - model.threshold * spikes, count + spikes
        return model.fc2(count) / model.timesteps

    return worst_case(model, images, labels, eps, [ascent(guide, 60, 0.8)], targets=4, every=60, draws=50)


def attack_sparse_coding(model: nn.Sequential, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Differentiates through the whole competition, with a smooth threshold that hardens as the search goes on."""
    coder, head = model
    atoms = coder.dictionary().detach()
    inhibition = (atoms @ atoms.T).fill_diagonal_(0)

    def guide(x: Tensor, softness: float) -> Tensor:
        drive = x.flatten(1) @ atoms.T
        states = active = torch.zeros_like(drive)
        for _ in range(coder.iterations):
            states = states + (drive - states - active @ inhibition) / coder.tau
            active = states * torch.sigmoid((states - coder.threshold) / (0.005 + 0.1 * softness))
        return softened(head, active, softness)

    return worst_case(model, images, labels, eps, [ascent(guide, 120, 0.8, 0.5)])


def _witnesses(clean: Tensor, codebook: Tensor, eps: float, steps: int = 40) -> Tensor:
    """For each patch and code, a patch within the budget that has that code, if a subgradient search finds one."""
    distinct, copies = clean.flatten(0, -2).unique(dim=0, return_inverse=True)
    low, high = (distinct[:, None] - eps).clamp(min=0), (distinct[:, None] + eps).clamp(max=1)
    x = codebook.clamp(low, high)
    for step in range(steps):
        towards = codebook - patches.NearestCode.apply(x, codebook)
        x = (x + 2 * eps * (1 - step / steps) ** 2 * F.normalize(towards, dim=-1)).clamp(low, high)
    return x[copies].unflatten(0, clean.shape[:-1])


def attack_vector_quantiser(
    model: nn.Sequential, images: Tensor, labels: Tensor, eps: float, steps: int = 60
) -> Tensor:
    """Lists the codes that each patch can reach, and moves ever fewer patches to the one that the gradient prefers."""
    quantiser, net = model
    witnesses = _witnesses(quantiser.split(images), quantiser.codebook, eps)

    def search(held: Tensor, eps: float, loss: Loss) -> Iterator[Tensor]:
        choices = witnesses[torch.cdist(held.flatten(1), images.flatten(1)).argmin(1)]
        codes = patches.NearestCode.apply(choices, quantiser.codebook)
        x, velocity = quantiser.split(held), torch.zeros_like(held)
        for step in range(steps):
            seen = quantiser(quantiser.join(x))
            with torch.enable_grad():
                losses = loss(softened(net, seen.requires_grad_(), 1 - step / steps))
                velocity = 0.6 * velocity + torch.autograd.grad(losses.sum(), seen)[0]
            best = (quantiser.split(velocity)[..., None, :] @ codes.mT).argmax(-1, keepdim=True)
            moved = torch.rand_like(x[..., :1]) < 0.5 * (1 - step / steps) ** 2 + 0.05
            x = torch.where(moved, choices.take_along_dim(best, -2)[..., 0, :], x)
            yield quantiser.join(x)

    return worst_case(model, images, labels, eps, [search])


def _denoised(model: patches.PixelDeflection, x: Tensor, level: int = 0) -> Tensor:
    if level == len(model.wavelets):
        return x
    wavelet, half = x.new_tensor(model.wavelets[level]), x.shape[-1] // 2
    bands = (wavelet @ x @ wavelet.T).unflatten(3, (2, half)).unflatten(2, (2, half))
    signal = (bands.square().mean((3, 5), keepdim=True) - model.sigma**2).clamp(min=1e-12)
    shrunk = bands.sign() * (bands.abs() - model.sigma**2 / signal.sqrt()).relu()
    shrunk[:, :, 0, :, 0] = _denoised(model, bands[:, :, 0, :, 0], level + 1)
    return wavelet.T @ shrunk.reshape(x.shape) @ wavelet


def attack_pixel_deflection(
    model: patches.PixelDeflection, images: Tensor, labels: Tensor, eps: float, steps: int = 80
) -> Tensor:
    """Differentiates the deflections and the denoiser, with its thresholds, and averages over draws by momentum."""
    colours, places = images.new_tensor(model.colours), np.arange(images[0, 0].numel()).reshape(1, *images.shape[2:])

    def guide(x: Tensor, softness: float) -> Tensor:
        sources = torch.from_numpy(np.stack([model.deflect(places.copy()) for _ in x])).to(x.device)
        deflected = x.flatten(2).take_along_dim(sources.flatten(2), 2)
        denoised = _denoised(model, (colours @ deflected).view_as(x))
        return model.classifier((colours.inverse() @ denoised.flatten(2)).view_as(x).clamp(0, 1))

    loss = partial(log_odds, labels=labels, rivals=~F.one_hot(labels, 10).bool())
    *_, last = ascent(guide, steps, 0.85)(images, eps, loss)
    return last


UNSEEN = {
    "binary-net": Defence(neurons.binary_net, attack_binary_net, ("hard step", "saturation"), 0.0015),
    "spiking-net": Defence(neurons.spiking_net, attack_spiking_net, ("hard step", "randomness", "loop"), 0.07),
    "sparse-coding": Defence(neurons.sparse_coding, attack_sparse_coding, ("detached", "loop", "hard step"), 0.08),
    "vector-quantiser": Defence(patches.vector_quantiser, attack_vector_quantiser, ("selection", "hard step"), 0.215),
    "pixel-deflection": Defence(
        patches.pixel_deflection, attack_pixel_deflection, ("detached", "randomness"), 1 / 255, "cifar10"
    ),
}
