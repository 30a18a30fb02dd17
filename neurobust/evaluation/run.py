"""`evaluate`: the one path by which every robustness figure is made."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from neurobust.attacks import Attack, Threat
from neurobust.errors import InputError
from neurobust.evaluation import identity, masking, summary, sweeps
from neurobust.evaluation.probe import run_probe
from neurobust.evaluation.suites import suite_for
from neurobust.evaluation.worst_case import WorstCase
from neurobust.inspection.context import Array, attacking
from neurobust.report import FORMAT_VERSION, Report
from neurobust.runtime.settings import arguments_of, at_least, describe
from neurobust.storage.jobs import SavedJobs
from neurobust.threats import Norm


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
    class_names: Sequence[str] | None = None
    checkpoint: str | None = None
    training: Mapping[str, Any] | None = None
    training_seed: int | None = None
    training_cost: Mapping[str, Any] | None = None


def evaluate(
    model: nn.Module,
    images: Array,
    labels: Array,
    attacks: str | Mapping[str, Attack] = "audit",
    norm: Norm | str = "linf",
    eps: float | str | None = None,
    seed: int = 0,
    unlabelled: Array | None = None,
    *,
    effort: float = 1.0,
    draws: int = 20,
    eps_sweep: Sequence[float | str] = (),
    steps_sweep: Sequence[int] = (),
    noise_sweep: Sequence[float] = (),
    subject: Subject | None = None,
    batch_size: int | None = None,
    resume_dir: str | Path | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Report:
    """Attacks a model and scores each image's worst case, in float32 and eval mode, on the model's device.

    Args:
        model: Maps NCHW images in [0, 1] to logits. It may be random. It is left as it was found.
        images: Floats in [0, 1], NCHW.
        labels: The class of each image.
        attacks: `audit`, `pgd`, `autoattack`, `autoattack-rand`, a paper's suite, or a dict of attacks.
        norm: `linf`, `l2`, or a `Norm` of your own.
        eps: The budget, such as `8 / 255`. The default is 8/255 for Linf and 0.5 for L2.
        seed: Fixes every random choice.
        unlabelled: Images like those under test, to distil a surrogate on. uint8 is fine here.
        effort: Multiplies the steps and queries of `audit` and `pgd`.
        draws: Draws of a random model that each image is scored on.
        eps_sweep: Further budgets at which to run the attacks, for a curve.
        steps_sweep: Numbers of steps at which to run PGD, for a curve.
        noise_sweep: Standard deviations of Gaussian noise at which to measure accuracy, for a curve.
        subject: Names for the report.
        batch_size: The most images in one pass. The default is 128 on a CPU and 512 on a GPU, fewer if they are large.
        resume_dir: Keeps finished work here until the end, so that the same call goes on after a kill.
        distributed: Shares the work among the ranks of torch.distributed. Each must make the same call.
        progress: Shows progress bars for long stages.
    """
    threat, subject = Threat.parse(norm, eps), subject or Subject()
    suite, saved = suite_for(attacks, threat), None
    budgets = [Threat.parse(norm, budget).eps for budget in eps_sweep]
    at_least(1, draws=draws, steps_sweep=min(steps_sweep, default=1))
    at_least(0, noise_sweep=min(noise_sweep, default=0))
    at_least(0.001, effort=effort)
    with attacking(model, images, labels, threat, seed, unlabelled, batch_size, distributed, progress) as context:
        target, work = context.target, context.work
        names = [str(name) for name in subject.class_names or range(target.num_classes)]
        if len(names) != target.num_classes:
            raise InputError(f"There are {len(names)} class names, but the model has {target.num_classes} classes.")
        settings = {"threat": threat, "attacks": attacks, "effort": effort, "draws": draws}
        if resume_dir is not None:
            inputs = (target.model, identity.behaviour(context), context.images, context.labels, context.pool)
            rest = (
                seed,
                budgets,
                list(steps_sweep),
                list(noise_sweep),
                target.batch_size,
                work.ranks,
                work.device.type,
            )
            key = identity.digest(inputs, settings, rest, version("neurobust"), str(torch.__version__))
            saved = work.store = SavedJobs(Path(resume_dir).expanduser() / key)

        state, probe = WorstCase(context, draws, bool(attacks or budgets or len(steps_sweep))), run_probe(context)

        def run(state: WorstCase) -> None:
            for stage in suite(state, probe, effort):
                state.try_attack(stage)

        run(state)
        warnings = masking.warnings_for(state, probe, audited=attacks == "audit")
        curves = {"steps": sweeps.over_steps(state, steps_sweep)}
        curves["eps"] = sweeps.over_eps(state, budgets, run)
        curves["noise"] = sweeps.over_noise(state, noise_sweep)
        if saved and work.rank == 0:
            saved.delete()

        # With no name and no training record, nothing says that other weights are the same model at another seed.
        family = [subject.name, subject.training] if subject.name or subject.training else target.model
        record = {
            "format_version": FORMAT_VERSION,
            "neurobust_version": version("neurobust"),
            "name": subject.name or _name_of(model),
            "group": identity.digest(family, _name_of(model), describe(settings), context.images, context.labels),
            "model": {
                "settings": describe(model),
                "checkpoint": subject.checkpoint,
                "training_seed": subject.training_seed,
                "training_cost": subject.training_cost,
                "weights": identity.digest(target.model),
                "weights_in_use": _weights_in_use(model),
                "random": target.random,
                "averaged_draws": max(arguments_of(part).get("draws", 1) for part in model.modules()),
            },
            "data": {"name": subject.data, "split": subject.split, "images": len(context.labels)},
            "class_names": names,
            "threat": {"norm": threat.norm.name, "eps": threat.eps, "text": str(threat)},
            "suite": attacks if isinstance(attacks, str) else "custom",
            "effort": effort,
            "seed": seed,
            "draws": target.draws(draws),
            "unlabelled": 0 if context.pool is None else len(context.pool),
            "warnings": warnings,
            "accuracy": summary.accuracies(state),
            "attacks": [outcome.row for outcome in state.outcomes],
            "probe": asdict(probe),
            "cost": {name: work.spent[name] for name in ("forward", "backward", "seconds")},
            "curves": curves,
            "corruptions": [],
            "per_class": summary.per_class(state, names),
            "gallery": summary.gallery(state, names),
        }
        return Report(record, state.images, context.labels)


def _weights_in_use(model: nn.Module) -> str | None:
    """What a model that holds several sets of weights says of the one it classifies with."""
    return next(filter(None, (getattr(part, "weights_in_use", None) for part in model.modules())), None)


def _name_of(model: nn.Module) -> str:
    """The method and its networks, such as `PCnetPurifier (PCnet, CNN)`."""
    parts = [type(part).__name__ for part in arguments_of(model).values() if isinstance(part, nn.Module)]
    return type(model).__name__ + (f" ({', '.join(parts)})" if parts else "")
