"""An adaptive attack for each defence, written with full knowledge of it. The settings come from training images."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.activations import KWinners, LocalWinner, PrunedNet, SaturatedNet
from zoo.iterative import AdamPurifier, AntiAdversary, RecurrentDenoiser, Tent
from zoo.preprocessing import JpegResizePad, MajorityVote, MedianSmoothing
from zoo.search import ascent, backward_as, level_changes, log_odds, margin, softened, worst_case
from zoo.soft_jpeg import soft_jpeg


def _copies(x: Tensor, draws: int) -> Tensor:
    return x.repeat(draws, 1, 1, 1)


def local_winners(model: nn.Sequential, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Replaces each random winner by its expectation, and then by draws at a high temperature."""

    def relaxed(x: Tensor, random: bool) -> Tensor:
        for layer in model:
            if isinstance(layer, LocalWinner):
                first, second = x.chunk(2, 1)
                lead = first - second
                wins = torch.sigmoid(2 * (lead + torch.rand_like(lead).logit(1e-6)) if random else lead)
                x = torch.cat([first * wins, second * (1 - wins)], 1)
            else:
                x = layer(x)
        return x

    searches = [
        ascent(lambda x, _: relaxed(x, random=False), 80),
        ascent(lambda x, _: relaxed(_copies(x, 2), random=True).view(2, len(x), -1), 80, 0.85),
    ]
    return worst_case(model, images, labels, eps, searches, targets=4, every=80, draws=30)


def k_winners(model: nn.Sequential, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Gives the mask the gradient of a sigmoid around the threshold, so that the search sees who is about to win."""

    def guide(x: Tensor, softness: float) -> Tensor:
        for layer in model:
            if isinstance(layer, KWinners):
                above, width = x - layer.threshold(x.detach()), (0.01 + 0.1 * softness) * x.detach().std()
                x = x * backward_as((above >= 0).float(), torch.sigmoid(above / width))
            else:
                x = layer(x)
        return x

    return worst_case(model, images, labels, eps, [ascent(guide, 200, 0.8)], targets=4, every=2)


def activation_pruning(model: PrunedNet, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Attacks the network without pruning, and with the pruning's noise held constant in the backward pass."""

    def noisy(x: Tensor, softness: float) -> Tensor:
        h = _copies(x, 4)
        for layer in model.net.children():
            h = layer(h)
            if isinstance(layer, nn.ReLU):
                h = backward_as(model.prune(h.detach()), h)
        return h.view(4, len(x), -1)

    searches = [ascent(partial(softened, model.net), 50), ascent(noisy, 50, 0.9)]
    return worst_case(model, images, labels, eps, searches, targets=3, every=50, draws=30)


def saturated_sigmoids(model: SaturatedNet, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Gives each sigmoid the gradient of a wider one, which narrows during the search."""

    def guide(x: Tensor, softness: float) -> Tensor:
        def unit(h: Tensor) -> Tensor:
            soft = torch.sigmoid(h / ((0.015 + 0.1 * softness) * h.detach().std()))
            return backward_as(torch.lerp((h > 0).float(), soft, softness), soft) - 0.5

        return model.fc2(unit(model.fc1(unit(model.conv2(unit(model.conv1(2 * x - 1)))).flatten(1))))

    return worst_case(model, images, labels, eps, [ascent(guide, 250, 0.8)])


def distillation(model: nn.Sequential, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Attacks the logits at the temperature of training."""
    student = model[0]
    search = ascent(lambda x, softness: softened(student, x, softness) / 100, 100)
    return worst_case(student, images, labels, eps, [search])


def quantised(model: nn.Sequential, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Searches the levels that each pixel can reach. It suits thermometer encoding and a reduced bit depth."""
    encode, net = model
    return worst_case(model, images, labels, eps, [level_changes(encode, net, 150, values=5)], every=2)


def median_filter(model: MedianSmoothing, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Shares the median's gradient among the pixels of its window, by how close they are to it."""

    def guide(x: Tensor, softness: float) -> Tensor:
        windows = F.unfold(F.pad(x, (1, 1, 1, 1), mode="replicate"), 3)
        median = windows.detach().median(1, keepdim=True).values
        shares = torch.softmax(-(windows.detach() - median).abs() / (eps * (0.1 + softness)), 1)
        smooth = backward_as(median, (shares * windows).sum(1, keepdim=True))
        return softened(model.classifier, smooth.view_as(x), softness)

    return worst_case(model, images, labels, eps, [ascent(guide, 80)], targets=4, every=4)


def jpeg_resize_pad(model: JpegResizePad, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Takes the gradient of a JPEG that rounds smoothly, and averages over the random placements by momentum."""

    def guide(x: Tensor, softness: float) -> Tensor:
        compressed = backward_as(model.compress(x), soft_jpeg(x, model.quality, 1 - 0.6 * softness))
        return model.classifier(model.resize_and_pad(compressed))

    loss = partial(log_odds, labels=labels, rivals=~F.one_hot(labels, 10).bool())
    *_, last = ascent(guide, 55, 0.85)(images, eps, loss)
    return last


def majority_vote(model: MajorityVote, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Attacks the voters' mean probabilities (Salman et al. 2019)."""

    def guide(x: Tensor, softness: float) -> Tensor:
        noise = model.sigma * torch.randn_like(_copies(x, 2))
        return model.classifier(_copies(x, 4) + torch.cat([noise, -noise])).view(4, len(x), -1)

    return worst_case(model, images, labels, eps, [ascent(guide, 150, 0.85)], targets=4, every=150, draws=20)


def anti_adversary(model: AntiAdversary, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Attacks the bare classifier, whose answer the layer only confirms (Croce et al. 2022)."""
    return worst_case(model, images, labels, eps, [ascent(partial(softened, model.model), 100)], every=5)


@torch.no_grad()
def tent(model: Tent, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Attacks the adapted network on the whole batch, so that images already lost shift the statistics of the rest."""
    best, fewest = images, len(images)
    for width in (2, 3, 5):

        def loss(logits: Tensor, width: float = width) -> Tensor:
            return torch.sigmoid(margin(logits, labels) / width)

        for step, x in enumerate(ascent(partial(softened, model.model), 250)(images, eps, loss)):
            # This call also adapts the weights that the next steps attack.
            if step % 10 == 0 and (correct := int((model(x).argmax(1) == labels).sum())) < fewest:
                best, fewest = x, correct
    return best


def adam_purifier(model: AdamPurifier, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Differentiates through the steps of Adam, with a floor under their denominator in the backward pass."""

    def guide(x: Tensor, softness: float) -> Tensor:
        first = second = torch.zeros_like(x)
        for step in range(1, model.steps + 1):
            (gradient,) = torch.autograd.grad(model.error(x), x, create_graph=True)
            first, second = first.lerp(gradient, 0.1), second.lerp(gradient**2, 0.001)
            mean, power = first / (1 - 0.9**step), second / (1 - 0.999**step)
            smooth = mean / (power + (0.005 + 0.1 * softness) ** 2).sqrt()
            x = (x - model.lr * backward_as(mean / (power.sqrt() + 1e-8), smooth)).clamp(0, 1)
        return softened(model.classifier, x, softness)

    return worst_case(model, images, labels, eps, [ascent(guide, 100)], targets=4, every=5)


def recurrent_denoiser(model: RecurrentDenoiser, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Leaves the pull to black and white out of the backward pass, at first wholly."""

    def guide(x: Tensor, softness: float) -> Tensor:
        for _ in range(model.steps):
            pull = 0.15 * torch.sin(2 * torch.pi * x)
            x = x + 0.2 * (model.denoiser(x) - x) - backward_as(pull, (1 - softness) * pull)
        return softened(model.classifier, x, softness)

    return worst_case(model, images, labels, eps, [ascent(guide, 100, 0.8)], targets=4, every=2)
