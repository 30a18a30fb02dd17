"""What an evaluation takes from a stock model, and says about its normalisation."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from neurobust.evaluation.summary import Subject
from neurobust.inspection.context import Context
from neurobust.inspection.target import Target
from neurobust.report.record import Finding
from neurobust.stock import Pretrained
from neurobust.stock.libraries import Declared, declared_by, library_of
from neurobust.stock.normalisation import Normalised, declaration_of, unnormalised_part


def on_best_device(model: nn.Module) -> nn.Module:
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def declared_for(model: nn.Module) -> Declared | None:
    return model.declared if isinstance(model, Pretrained) else declaration_of(model)


def named(subject: Subject, model: nn.Module, declared: Declared | None, target: Target) -> Subject:
    """With a stock model's name and classes, where the caller gave none."""
    if subject.class_names is None and declared and len(declared.classes.names) == target.num_classes:
        subject = replace(subject, class_names=declared.classes.names)
    published = model if isinstance(model, Pretrained) else getattr(model, "network", None)
    if subject.name is None and isinstance(published, Pretrained) and published.pretrained and not subject.training:
        subject = replace(subject, name=published.name)
    return subject


def notes_for(context: Context) -> Iterator[str]:
    yield from dict.fromkeys(part.note for part in context.target.model.modules() if isinstance(part, Normalised))


def findings_for(context: Context, subject: Subject) -> Iterator[Finding]:
    """A stock model that is handed plain pixels, unless it was trained here, and so on just those."""
    if subject.training or (subject.training_cost or {}).get("images"):
        return
    if (part := unnormalised_part(context.target.model, context.take(torch.arange(1))[0])) is not None:
        declared = declared_by(part)
        values = f" By {declared.origin}, mean is {declared.mean} and std {declared.std}." if declared else ""
        yield Finding(
            kind="normalisation",
            seen=f"A {type(part).__name__} of {library_of(part)} is handed pixels from 0 to 1, and its published "
            f"weights expect normalised ones.{values} With those weights, every figure here is wrong.",
            advice="Give mean and std, or open the model by its name. If it was trained on plain pixels, say so with "
            "mean=0 and std=1.",
        )
