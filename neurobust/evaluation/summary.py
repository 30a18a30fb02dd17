"""Turns the state of a finished evaluation into its report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from neurobust.attacks import Attack
from neurobust.errors import InputError
from neurobust.evaluation import identity, statistics
from neurobust.evaluation.probe import Probe
from neurobust.evaluation.worst_case import WorstCase
from neurobust.report import Report, record
from neurobust.report.charts import as_png
from neurobust.runtime.settings import arguments_of, describe

_GALLERY_SIZE = 10
_RULES = {"expected": statistics.expected, "majority": statistics.majority, "worst_of_n": statistics.worst_of_n}


@dataclass(frozen=True)
class Subject:
    """What a report says about the model and the images.

    Attributes:
        name: The model's name. `neurobust report` averages runs that share it and all their settings, as seeds.
        data: The name of the data set.
        split: The part of it that the images come from.
        class_names: One for each logit.
        checkpoint: Where the weights came from.
        training: How they were trained, apart from the seed.
        training_seed: That seed.
        training_cost: The `images`, `seconds` and `cpu_seconds` of that training, and those of its `sources`.
    """

    name: str | None = None
    data: str = "unnamed"
    split: str = "as given"
    class_names: Sequence[str] | np.ndarray | None = None
    checkpoint: str | None = None
    training: Mapping[str, Any] | None = None
    training_seed: int | None = None
    training_cost: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("training_seed", "training_cost"):
            kind: Any = record.Model.model_fields[name].annotation
            try:
                TypeAdapter(kind).validate_python(describe(getattr(self, name)))
            except ValidationError as error:  # now, and not once the attacks have run
                raise InputError(f"{name} cannot be {getattr(self, name)!r}: {error.errors()[0]['msg']}.") from error

    def names_of(self, classes: int) -> list[str]:
        """The name of each of a model's classes."""
        given = range(classes) if self.class_names is None else self.class_names
        names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in given]
        if len(names) != classes:
            raise InputError(f"There are {len(names)} class names, but the model has {classes} classes.")
        return names


def report_of(
    state: WorstCase,
    probe: Probe,
    model: nn.Module,
    subject: Subject,
    attacks: str | Mapping[str, Attack],
    effort: float,
    curves: dict[str, list[record.Point]],
    findings: list[record.Finding],
    notes: list[str],
) -> Report:
    """Call it while the model is still lent. `model`, `subject`, `attacks` and `effort` are as given to `evaluate`."""
    context, target, threat = state.context, state.context.target, state.context.threat
    names = subject.names_of(target.num_classes)
    settings = describe({"threat": threat, "attacks": attacks, "effort": effort, "draws": state.draws})
    # With no name and no record of the training set, nothing says that other weights are this model at another seed.
    known = subject.name or (subject.training and subject.training.get("data", True))
    family = [subject.name, subject.training, identity.attributes(target.model)] if known else target.model
    # Rounded, as the last bits vary between machines.
    behaviour = context.work.once("behaviour", lambda: identity.digest(identity.behaviour(context)[0].bfloat16()))
    typed = record.Evaluation(
        name=str(subject.name or _name_of(model)),
        group=identity.digest(family, _name_of(model), settings, context.images, context.labels, context.pool),
        model=record.Model(
            settings=describe(model),
            checkpoint=describe(subject.checkpoint),
            training_seed=subject.training_seed,
            training_cost=describe(subject.training_cost),
            weights=identity.digest(target.model),
            behaviour=behaviour,
            weights_in_use=_weights_in_use(model),
            random=target.random,
            averaged_draws=max(arguments_of(part).get("draws", 1) for part in model.modules()),
        ),
        data=record.Data(name=str(subject.data), split=str(subject.split), images=len(context.labels)),
        class_names=names,
        threat=record.Budget(norm=threat.norm.name, eps=threat.eps, text=str(threat)),
        suite=attacks if isinstance(attacks, str) else "custom",
        effort=effort,
        seed=context.work.seed,
        draws=target.draws(state.draws),
        unlabelled=0 if context.pool is None else len(context.pool),
        findings=findings,
        notes=notes,
        accuracy=dict(_accuracies(state)),
        attacks=state.rows(),
        probe=asdict(probe),
        cost=record.Cost(**{name: context.work.spent[name] for name in record.Cost.model_fields}),
        curves=curves,
        per_class=list(_per_class(state, names)),
        gallery=list(_gallery(state, names)),
    )
    return Report(typed, state.images, context.labels)


def _weights_in_use(model: nn.Module) -> str | None:
    """What a model that holds several sets of weights says of the one it classifies with."""
    return next(filter(None, (getattr(part, "weights_in_use", None) for part in model.modules())), None)


def _name_of(model: nn.Module) -> str:
    """The method and its networks, such as `PCnetPurifier (PCnet, CNN)`."""
    parts = [type(part).__name__ for part in arguments_of(model).values() if isinstance(part, nn.Module)]
    return type(model).__name__ + (f" ({', '.join(parts)})" if parts else "")


def _accuracies(state: WorstCase) -> Iterator[tuple[str, record.Accuracies]]:
    """Under each decision rule. A deterministic model has only one."""
    for name, rule in _RULES.items():
        if state.context.target.random or name == "expected":
            clean, robust = (rule(each, state.context.labels) for each in (state.clean_predictions, state.predictions))
            yield name, record.Accuracies(clean=statistics.estimate(clean), robust=statistics.estimate(robust))


def _per_class(state: WorstCase, names: Sequence[str]) -> Iterator[record.ClassResult]:
    labels = state.context.labels
    counts, right = labels.bincount(), statistics.expected(state.clean_predictions, labels)
    clean, robust = ((labels.bincount(each) / counts).tolist() for each in (right, state.correct))
    for k in labels.unique().tolist():
        yield record.ClassResult(name=names[k], images=int(counts[k]), clean=clean[k], robust=robust[k])


def _gallery(state: WorstCase, names: Sequence[str]) -> Iterator[record.Example]:
    """The first images that the attacks turned from right to wrong, then the first others."""
    labels = state.context.labels
    before, after = state.clean_predictions.mode(1).values, state.predictions.mode(1).values
    turned = (before == labels) & (after != labels)
    for index in torch.argsort(~turned, stable=True)[: _GALLERY_SIZE if state.outcomes else 0].tolist():
        clean, attacked = state.context.images[index], state.images[index]
        difference = 0.5 + (attacked - clean) / (2 * (attacked - clean).abs().max().clamp_min(1e-12))
        classes = {"label": labels, "clean_class": before, "attacked_class": after}
        seen = {key: names[int(each[index])] if each[index] >= 0 else "NaN" for key, each in classes.items()}
        yield record.Example(
            index=index, clean=as_png(clean), attacked=as_png(attacked), difference=as_png(difference), **seen
        )
