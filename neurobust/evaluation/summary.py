"""Turns the state of a finished evaluation into its report."""

import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from neurobust.attacks import Attack
from neurobust.errors import InputError
from neurobust.evaluation import identity, per_image, statistics
from neurobust.evaluation.least_change import nearest_of, sizes_of
from neurobust.evaluation.probe import Probe
from neurobust.evaluation.worst_case import WorstCase
from neurobust.inspection.context import Context
from neurobust.report import Report, record
from neurobust.report.paths import file_names, portable
from neurobust.runtime.settings import arguments_of, describe

_LIBRARIES = ("torch", "numpy", "lightning", "torchvision", "timm", "transformers", "torchattacks")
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
        indices: Each image's index in its source. The default counts from 0.
        sources: Each image's file name, or None.
        command: The words of the command line that started the run.
    """

    name: str | None = None
    data: str = "unnamed"
    split: str = "as given"
    class_names: Sequence[str] | np.ndarray | None = None
    checkpoint: str | None = None
    training: Mapping[str, Any] | None = None
    training_seed: int | None = None
    training_cost: Mapping[str, Any] | None = None
    indices: Sequence[int] | np.ndarray | Tensor | None = None
    sources: Sequence[str | None] | None = None
    command: Sequence[str] | None = None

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
        if names == (numbers := [str(label) for label in range(classes)])[: len(names) or None]:
            return numbers  # data that only numbers its classes may lack the last ones
        if len(names) != classes:
            raise InputError(f"There are {len(names)} class names, but the model has {classes} classes.")
        return names

    def origins_of(self, images: int) -> tuple[list[int], list[str | None]]:
        """The index and the file name of each of so many images."""
        indices = list(range(images)) if self.indices is None else [int(each) for each in self.indices]
        sources = file_names([None] * images if self.sources is None else self.sources)
        for name, given in (("indices", indices), ("sources", sources)):
            if len(given) != images:
                raise InputError(f"There are {len(given)} {name} for {images} images.")
        return indices, sources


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
    stopped: record.Stopped | None = None,
) -> Report:
    """Call it while the model is still lent. `model`, `subject`, `attacks` and `effort` are as given to `evaluate`.

    Args:
        stopped: Why the run ended before its attacks had, if it did.
    """
    context, target, threat = state.context, state.context.target, state.context.threat
    names = subject.names_of(target.num_classes)
    settings = describe({"threat": threat, "attacks": attacks, "effort": effort, "draws": state.draws})
    # With no name and no record of the training set, nothing says that other weights are this model at another seed.
    known = subject.name or (subject.training and subject.training.get("data", True))
    family = [subject.name, subject.training, identity.attributes(target.model)] if known else target.model
    # Rounded, as the last bits vary between machines.
    behaviour = context.work.once("behaviour", lambda: identity.digest(identity.behaviour(context)[0].bfloat16()))
    targets, shown = context.targets, nearest_of(state) or state  # least changes are shown whole, whatever the budget
    images, distances = per_image.digest_of(context), per_image.distances_of(shown)
    least = None if shown is state else sizes_of(shown, distances)
    columns = per_image.columns(shown, *subject.origins_of(len(distances)), distances if least is None else least)
    columns.correct, columns.target = state.correct.tolist(), None if targets is None else targets.tolist()
    hits = None if targets is None else statistics.expected(state.predictions, targets)
    columns.reached = None if hits is None else hits.tolist()
    typed = record.Evaluation(
        name=portable(str(subject.name or _name_of(model))),
        group=identity.digest(family, _name_of(model), settings, images, context.pool, columns.target),
        model=record.Model(
            settings=portable(model),
            checkpoint=portable(subject.checkpoint),
            training_seed=subject.training_seed,
            training_cost=describe(subject.training_cost),
            weights=identity.digest(target.model),
            behaviour=behaviour,
            weights_in_use=_weights_in_use(model),
            random=target.random,
            averaged_draws=max(arguments_of(part).get("draws", 1) for part in model.modules()),
        ),
        data=record.Data(name=portable(str(subject.data)), split=str(subject.split), images=len(context.labels)),
        class_names=names,
        threat=record.Budget(
            norm=threat.norm.name,
            eps=threat.eps,
            text=f"{type(threat.norm).__name__} {threat.norm.budget_text(threat.eps)}",
            targeted=targets is not None,
            quantize=threat.quantize,
        ),
        suite=attacks if isinstance(attacks, str) else "custom",
        effort=effort,
        seed=context.work.seed,
        draws=target.draws(state.draws),
        unlabelled=0 if context.pool is None else len(context.pool),
        findings=findings,
        notes=notes,
        accuracy=dict(_accuracies(state)),
        attacks=[row.model_copy(update={"settings": portable(row.settings)}) for row in state.rows()],
        probe=asdict(probe),
        cost=record.Cost(**{name: context.work.spent[name] for name in record.Cost.model_fields}),
        curves=curves,
        per_class=list(_per_class(state, names)),
        gallery=list(per_image.gallery(shown, columns, names)),
        staged=any(outcome.stage.indices is not None for outcome in state.outcomes),
        stopped=stopped,
        target_success=None if hits is None else statistics.estimate(hits),
        least_change=None if least is None else per_image.least_change(least),
        environment=_environment(context, subject.command),
        images_digest=images,
        per_image=columns,
    )
    return Report(typed, shown.images, context.labels)


def _environment(context: Context, command: Sequence[str] | None) -> record.Environment:
    device = context.work.device
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in context.target.model.parameters()}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return record.Environment(
        command=portable([str(word) for word in command]) if command else None,
        device=f"{device.type} ({getattr(gpu, 'name', platform.machine())})",
        dtype=", ".join(sorted(dtypes)) or "float32",
        batch_size=context.target.batch_size,
        processes=context.work.ranks,
        versions={"Python": platform.python_version()} | {name: str(each) for name, each in versions.items() if each},
    )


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
