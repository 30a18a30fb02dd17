"""Counts training FLOPs as PyTorch's counter does for direct convolutions: two for each multiply-add of a product."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from neurobust.errors import InputError
from neurobust.runtime.settings import arguments_of
from neurobust.training.classifier import Classifier
from opl.akorn import AKOrN
from opl.pretrain import Pretraining


class Passes(NamedTuple):
    """FLOPs for one image: of a forward pass, and of one with the gradient of the image or of the weights."""

    forward: int
    attack: int
    training: int


def _products(module: nn.Module) -> int:
    """At one position. Every weight of two or four dimensions is used once."""
    weights = (weight for name, weight in module.named_parameters() if name.endswith("weight"))
    return sum(2 * weight.numel() for weight in weights if weight.ndim > 1)


def _akorn(network: AKOrN, height: int, width: int) -> Passes:
    """From the shapes of its weights, since its fast convolutions do other arithmetic."""
    steps, kept = (arguments_of(network)[name] for name in ("steps", "gradient_steps"))
    stem = _products(network.stem) * height * width
    first_coupling = _products(network.oscillators[0]) * height * width
    forward, cut = stem + _products(network.head), 0
    for layer, (oscillators, readout) in enumerate(zip(network.oscillators, network.readouts, strict=True)):
        if layer in (1, 2):
            height, width = -(-height // 2), -(-width // 2)
        coupling, transition = _products(oscillators), _products(network.transitions[layer - 1]) if layer else 0
        forward += (2 * transition + steps * coupling + _products(readout)) * height * width  # of state and of drive
        if kept:
            cut += (2 * transition + (2 * max(steps - kept, 0) + 1) * coupling) * height * width
    # The random state needs no gradient, and in training neither does the image.
    return Passes(forward, 2 * forward - first_coupling, 3 * forward - (cut or first_coupling) - stem)


def _measured(network: nn.Module, shape: Sequence[int]) -> Passes:
    network, counts = copy.deepcopy(network).cpu().float().eval(), []
    for of_image, of_weights in ((False, False), (True, False), (False, True)):
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            logits = network.requires_grad_(of_weights)(torch.zeros(1, *shape, requires_grad=of_image).clone())
            if logits.requires_grad:
                logits.sum().backward()
        counts.append(counter.get_total_flops())
    return Passes(*counts)


def passes(network: nn.Module, shape: Sequence[int]) -> Passes:
    """The cost of one image of this shape, which is channels, height and width."""
    return _akorn(network, *shape[1:]) if isinstance(network, AKOrN) else _measured(network, shape)


def training_flops(method: nn.Module, shape: Sequence[int]) -> int:
    """The cost of one training step on one image of this shape."""
    if isinstance(method, Classifier):
        cost = passes(method.network, shape)
        return cost.training + (method.adversary.steps * cost.attack if method.adversary else 0)
    if not isinstance(method, Pretraining):
        raise InputError(f"FLOPs are counted for classifiers and pretraining, not for a {type(method).__name__}.")
    backbone, projector = method.kept_encoder.backbone, _products(method.kept_encoder.projector)
    cost, unused = passes(backbone, shape), _products(backbone.head)
    encoders = 2 if method.slow_views else 1
    heads = _products(method) - encoders * _products(method.kept_encoder) + projector
    return 2 * (cost.training + 3 * (heads - unused)) + method.slow_views * (cost.forward - unused + projector)
