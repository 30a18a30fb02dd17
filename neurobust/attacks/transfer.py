"""Attacks that take their gradient from a stand-in for the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from neurobust import checkpoints
from neurobust.attacks.base import Access, Attack
from neurobust.attacks.context import Context
from neurobust.attacks.gradient import PGD
from neurobust.attacks.isolation import borrowed
from neurobust.attacks.target import Target
from neurobust.attacks.threat import Threat
from neurobust.errors import InputError


@runtime_checkable
class OffersObjectives(Protocol):
    """A model that knows a better way to attack it than its own gradient."""

    def adaptive_objectives(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """Named, differentiable functions from NCHW images in [0, 1] to one score for each class."""
        ...


@runtime_checkable
class OffersGradients(Protocol):
    """A part of a model that can give the same outputs with a more useful gradient."""

    def other_gradients(self) -> Mapping[str, AbstractContextManager[None]]:
        """Named contexts, inside each of which the module has that gradient."""
        ...


def objectives_of(model: nn.Module) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """All that `Adaptive` can name."""
    yield from offered_objectives(model)
    yield from offered_gradients(model)


def offered_gradients(model: nn.Module) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """The model's own logits, with each other gradient that a part of it offers."""
    parts = [module for module in model.modules() if isinstance(module, OffersGradients)]

    def with_gradient(name: str, images: Tensor) -> Tensor:
        with ExitStack() as contexts:
            for offers in (part.other_gradients() for part in parts):
                if name in offers:
                    contexts.enter_context(offers[name])
            return model(images)

    for name in dict.fromkeys(name for part in parts for name in part.other_gradients()):
        yield name, partial(with_gradient, name)


def offered_objectives(model: nn.Module) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """What the model, or the outermost module in it that has any, offers."""
    offering = next((module for module in model.modules() if isinstance(module, OffersObjectives)), None)
    yield from () if offering is None else offering.adaptive_objectives().items()


def by_objective(target: Target, name: str | None) -> Target:
    """The target with that objective in the place of its logits. None leaves it as it is."""
    if name is None:
        return target
    offered = dict(objectives_of(target.model))
    if name not in offered:
        raise InputError(f"The model offers no objective {name!r}. It has: {list(offered)}.")
    return replace(target, function=lambda images: offered[name](images.clone()))


@dataclass(frozen=True)
class Transfer(Attack):
    """PGD on another model.

    Args:
        source: That model, or the path of its checkpoint.
        pgd: The attack on it. The model under test chooses among restarts and targets.
    """

    access: ClassVar[Access] = "transfer"
    source: str | Path | nn.Module
    pgd: PGD = field(default_factory=PGD)

    def __post_init__(self) -> None:
        if not isinstance(self.source, nn.Module):
            checkpoints.read(self.source)  # fails now, not after the attacks before this one

    def prepare(self, context: Context) -> Attack:
        return self if isinstance(self.source, nn.Module) else replace(self, source=checkpoints.load(self.source))

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        assert isinstance(self.source, nn.Module)
        with borrowed(self.source, images.device) as source:
            guide = Target.of(source, images, target.batch_size)
            if guide.num_classes != target.num_classes:
                raise InputError(f"The source has {guide.num_classes} classes, and the model {target.num_classes}.")
            return self.pgd.search(guide, target, images, labels, threat)


@dataclass(frozen=True)
class Adaptive(Attack):
    """PGD on one of the objectives that the model offers through `adaptive_objectives` or `other_gradients`.

    Args:
        objective: Its name.
        pgd: The attack on it.
    """

    objective: str
    pgd: PGD = field(default_factory=PGD)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.pgd.search(by_objective(target, self.objective), target, images, labels, threat)


@dataclass(frozen=True)
class AdaptiveBPDA(Adaptive):
    """`Adaptive`, with the objective's preprocessing as the identity on the way back."""

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.pgd.search(straight_through(by_objective(target, self.objective)), target, images, labels, threat)


@dataclass(frozen=True)
class BPDA(Attack):
    """PGD that treats all preprocessing as the identity on the way back (Athalye et al.).

    The gradient is taken at the last submodule that receives a tensor shaped like the images.

    Args:
        pgd: The attack that uses this gradient.
    """

    pgd: PGD = field(default_factory=PGD)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.pgd.perturb(straight_through(target), images, labels, threat)


def straight_through(target: Target) -> Target:
    """The same outputs, with BPDA's gradient."""

    def function(images: Tensor) -> Tensor:
        def reconnect(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            first = inputs[0] if inputs else None
            if isinstance(first, Tensor) and first.shape == images.shape and first.is_floating_point():
                return (first.detach() + (images - images.detach()), *inputs[1:])
            return None

        with ExitStack() as hooks:
            for module in target.model.modules():
                if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                    hooks.enter_context(module.register_forward_pre_hook(reconnect))
            return target.function(images)

    return replace(target, function=function)
