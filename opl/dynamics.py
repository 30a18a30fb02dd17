"""What an AKOrN's oscillators do on their way through it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from neurobust.errors import InputError
from neurobust.inspection.context import Array, attacking
from neurobust.runtime.devices import exact_float32
from neurobust.runtime.settings import arguments_of, require
from neurobust.threats import Threat
from opl.akorn import AKOrN

NEARBY_STATE, NEARBY_IMAGE, OTHER_STATE = "a nearby state", "a nearby image", "an independent state"
_DRAWS = 8


@dataclass(frozen=True)
class Dynamics:
    """One pass of some images, on the CPU. Step 0 is a layer's entry.

    Attributes:
        images: The images, NCHW.
        phases: For each layer, the angle of each channel pair, as (images, steps + 1, pairs, height, width).
        energies: -x . y for the mean oscillator, in the state that each step starts from, as (images, layers, steps).
        distances: For each change to the start, the RMS distance between an oscillator and its counterpart in the
            changed run, as (images, layers, steps + 1). Unrelated unit vectors are sqrt(2) apart.
        signal_share: The length of the mean input gradient through each layer's last step, as a share of the length of
            one exact gradient. It is the median over the images, and falls as the network grows more chaotic.
    """

    images: Tensor
    phases: list[Tensor]
    energies: Tensor
    distances: dict[str, Tensor]
    signal_share: float

    @property
    def growth(self) -> Tensor:
        """The factor by which a step of each layer parts two nearby states: a geometric mean over steps and images."""
        logs = self.distances[NEARBY_STATE].clamp_min(1e-30).log()
        return logs.diff().mean((0, 2)).exp()

    def figures(self) -> dict[str, Any]:
        """Means over the images by layer and step, as plain data. Distances take the geometric mean."""
        return {
            "images": len(self.images),
            "energy": self.energies.mean(0).tolist(),
            "distance": {name: each.log().mean(0).exp().tolist() for name, each in self.distances.items()},
            "growth_per_step": self.growth.tolist(),
            "signal_share": self.signal_share,
        }


def trace(network: AKOrN, images: Array, nudge: float = 1e-5, image_change: float = 1 / 255, seed: int = 0) -> Dynamics:
    """Runs the images from one random state, and again after each small change, in eval mode and float32.

    Args:
        network: It is left as it was found.
        images: Floats in [0, 1], NCHW, that fit in one batch.
        nudge: Standard deviation of the noise that makes the nearby state.
        image_change: Each pixel of the nearby image is this much higher or lower.
        seed: Fixes the states and the changes.
    """
    require(AKOrN, network=network)
    if not (nudge > 0 and 0 < image_change <= 1):
        raise InputError(f"nudge must be above 0, and image_change in (0, 1], not {nudge} and {image_change}.")
    size, unlabelled = arguments_of(network)["oscillator_dim"], torch.zeros(len(images), dtype=torch.int64)
    threat = Threat.parse("linf", image_change)
    with attacking(network, images, unlabelled, threat, seed) as context, torch.no_grad(), exact_float32():
        net: Any = context.target.model
        clean, layers = context.images.to(context.work.device), len(net.readouts)

        def run(inputs: Tensor, start: Tensor | None, energies: list[Tensor] | None = None) -> list[Tensor]:
            states: list[Tensor] = []
            net.features(inputs, start, energies, states)
            return [state.to("cpu", copy=True) for state in states]

        start, energies = run(clean, None)[0].to(clean.device), list[Tensor]()
        states = run(clean, start, energies)
        changes = {
            NEARBY_STATE: (clean, start + nudge * torch.randn_like(start)),
            NEARBY_IMAGE: (threat.project(clean + torch.randn_like(clean).sign(), clean), start),
            OTHER_STATE: (clean, torch.randn_like(start)),
        }
        distances = {name: _distances(states, run(*change), size, layers) for name, change in changes.items()}
        share = _signal_share(net, clean)
    count = len(states) // layers
    by_layer = [torch.stack(states[layer * count :][:count], 1) for layer in range(layers)]
    oscillators = torch.tensor([each[0, 0].numel() // size for each in by_layer])
    return Dynamics(
        context.images,
        [torch.atan2(each[:, :, 1::2], each[:, :, 0::2]) for each in by_layer],
        torch.stack(energies, 1).cpu().unflatten(1, (layers, -1)) / oscillators[:, None],
        distances,
        share,
    )


@torch.enable_grad()
def _signal_share(net: AKOrN, images: Tensor) -> float:
    """The gradients are those of the likeliest class's logit, less the mean logit."""
    images = images.clone().requires_grad_()
    classes = net(images).argmax(1, keepdim=True)

    def gradients() -> Tensor:
        draws = (net.head(net.features(images)) for _ in range(_DRAWS))
        leads = (logits.gather(1, classes).sum() - logits.mean(1).sum() for logits in draws)
        return torch.stack([torch.autograd.grad(lead, images)[0].flatten(1) for lead in leads])

    exact = gradients().norm(dim=2).median(0).values
    with net.other_gradients()["last step"]:
        first, second = gradients().mean(0), gradients().mean(0)  # their noises cancel in the product
    return float(((first * second).sum(1).clamp_min(0).sqrt() / exact).nan_to_num(0).median())


def _distances(states: list[Tensor], others: list[Tensor], size: int, layers: int) -> Tensor:
    squares = [(ours - theirs).square().flatten(1).mean(1) for ours, theirs in zip(states, others, strict=True)]
    return (size * torch.stack(squares, 1)).sqrt().unflatten(1, (layers, -1))
