"""Which runs are seeds of one experiment, and which experiments are of one model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from neurobust.report.record import Evaluation, corruption_mean
from neurobust.report.tables import Score, score


@dataclass(frozen=True, eq=False)
class Experiment:
    """Runs that differ only in their seeds."""

    runs: list[Evaluation]

    @property
    def first(self) -> Evaluation:
        return self.runs[0]

    def score(self, figure: Callable[[Evaluation], float | None]) -> Score | None:
        """Of a share of the images."""
        return score(map(figure, self.runs), self.first.data.images)

    @property
    def clean(self) -> Score | None:
        return self.score(lambda run: run.headline.clean.value)

    @property
    def robust(self) -> Score | None:
        return self.score(lambda run: run.headline.robust.value if run.headline.robust and run.attacked else None)

    @property
    def success(self) -> Score | None:
        """That of targeted attacks, if they ran."""
        return self.robust and self.score(lambda run: run.target_success.value if run.target_success else None)

    @property
    def figure(self) -> Score:
        """The one that ranks it: target success, else robust accuracy, or with no attack clean accuracy."""
        return next(each for each in (self.success, self.robust, self.clean) if each)

    @property
    def percent(self) -> float:
        """That figure, turned so that more is better for the model."""
        return round(100 - self.figure.mean if self.success else self.figure.mean, 9)

    @property
    def attacks(self) -> str:
        """The suite, and anything that weakened it."""
        run = self.first
        custom = " + ".join(attack.name for attack in run.attacks) or "steps sweep"
        name = run.suite if run.suite != "custom" else custom if run.attacked else "no attack"
        effort = f" at effort {run.effort:g}" if run.scaled_effort != 1 else ""
        return name + effort + (f", unfinished ({run.stopped})" if run.stopped else "")

    @property
    def warnings(self) -> int | str:
        """The number of findings, which is 0 only where every check ran."""
        if count := sum(len(run.findings) for run in self.runs):
            return count
        return "not checked" if not self.first.checked else "not all checked" if self.first.stopped else 0

    @property
    def withstood(self) -> list[float] | None:
        """Each image's share of draws that are right, or not its target, if all runs hold that for the same images."""
        digest = self.first.images_digest
        held = [run.per_image for run in self.runs if run.per_image and run.images_digest == digest]
        columns = [
            [1 - share for share in rows.reached] if self.success and rows.reached else rows.correct for rows in held
        ]
        return np.mean(columns, 0).tolist() if digest and len(columns) == len(self.runs) else None

    @property
    def corrupted(self) -> list[float]:
        """Each run's mean accuracy under corruption."""
        return [corruption_mean(run.corruptions) for run in self.runs if run.corruptions]


@dataclass(eq=False)
class Contestant:
    """A model, with every experiment on its weights. No other has its title."""

    title: str
    experiments: list[Experiment]


def contestants(records: Sequence[Evaluation]) -> list[Contestant]:
    """In the order of their first records."""
    experiments, found = _experiments(records), list[list[Experiment]]()
    for new in sorted(experiments, key=lambda each: -len(each.runs)):  # one with many seeds ties the others together
        fitting = [group for group in found if _is_of(new, group)]
        fitting.sort(key=lambda group: all(each.first.model.behaviour != new.first.model.behaviour for each in group))
        if fitting:
            fitting[0].append(new)
        else:
            found.append([new])
    found.sort(key=lambda group: min(map(experiments.index, group)))
    names = [group[0].first.name for group in found]
    titles = [name if names.count(name) == 1 else f"{name} [{number}]" for number, name in enumerate(names, 1)]
    return [Contestant(*each) for each in zip(titles, found, strict=True)]


def _is_of(new: Experiment, group: Iterable[Experiment]) -> bool:
    """Whether it shares weights with those experiments, and no run shows that the same weights behave otherwise."""
    pairs = [(a, b) for each in group for a in each.runs for b in new.runs if _have_the_same_weights(a, b)]
    return bool(pairs) and not any(_behave_differently(*pair) for pair in pairs)


def _have_the_same_weights(first: Evaluation, second: Evaluation) -> bool:
    a, b = first.model, second.model
    if (first.name, a.weights_in_use, a.averaged_draws) != (second.name, b.weights_in_use, b.averaged_draws):
        return False
    # The digest covers settings, which another release may spell otherwise. The seconds of a training run identify it.
    other_release = first.neurobust_version != second.neurobust_version and a.random == b.random
    return a.weights == b.weights or bool(other_release and a.training_cost and a.training_cost == b.training_cost)


def _behave_differently(first: Evaluation, second: Evaluation) -> bool:
    """The digest of logits depends on the images, the budget and the device too, so those must be the same."""

    def conditions(run: Evaluation) -> tuple[object, ...]:
        device = run.environment and run.environment.device
        return run.data, run.images_digest, run.threat, run.neurobust_version, device

    return first.model.behaviour != second.model.behaviour and conditions(first) == conditions(second)


def _experiments(records: Sequence[Evaluation]) -> list[Experiment]:
    """Only a repeat that gave the very same figures is left out."""
    alike: dict[str, dict[str, Evaluation]] = {}
    for run in records:
        corruptions = [(row.kind, row.severity, row.images) for row in run.corruptions]
        points = [(name, point.at) for name, curve in run.curves.items() for point in curve]
        settings = [run.group, run.neurobust_version, run.unlabelled, run.model.weights_in_use, run.threat, run.data]
        key = repr([settings, corruptions, points, run.stopped, run.attacked])
        outcome = repr(
            [run.model.weights, run.model.behaviour, run.seed, figures_of(run), run.target_success, run.warnings]
        )
        alike.setdefault(key, {}).setdefault(outcome, run)
    groups: list[list[Evaluation]] = []
    for runs in alike.values():
        found: list[list[Evaluation]] = []
        # By file name, so that each seed's best.ckpt meets the others' best.ckpt.
        for run in sorted(runs.values(), key=lambda run: PurePath(run.model.checkpoint or "").name):
            if group := next((each for each in found if all(_are_seeds(run, other) for other in each)), None):
                group.append(run)
            else:
                found.append([run])
        groups += found
    return [Experiment(runs) for runs in groups]


def _are_seeds(first: Evaluation, second: Evaluation) -> bool:
    """Whether one experiment's runs are the same model attacked at two seeds, or come from two training runs."""
    if first.model.weights == second.model.weights:
        return first.model.behaviour == second.model.behaviour and first.seed != second.seed
    return first.model.training_seed is None or first.model.training_seed != second.model.training_seed


def attack_figures(run: Evaluation) -> dict[str, float]:
    """The accuracy that each attack left, by name."""
    figures = {}
    for attack in run.attacks:
        name = attack.name + (" (the attack)" if attack.name in ("clean", "worst case") else "")
        figures[f"after {name}" if run.staged else name] = attack.accuracy.value
        if attack.logged_accuracy is not None:
            figures[f"{name}, as logged"] = attack.logged_accuracy
    return figures


def figures_of(run: Evaluation) -> dict[str, float]:
    """Every accuracy of an evaluation, by a name that is the same in its repeats. The audit's stages may vary."""
    figures = {"clean": run.headline.clean.value} | ({} if run.staged else attack_figures(run))
    if run.headline.robust:
        figures["worst case"] = run.headline.robust.value
    for name, curve in run.curves.items():
        text = run.threat.size_text if name == "eps" else "{:.4g}".format
        figures |= {f"{name} {text(point.at)}": point.accuracy.value for point in curve}
    figures |= {row.kind: corruption_mean(run.corruptions, row.kind) for row in run.corruptions}
    return figures | ({"mean over corruptions": corruption_mean(run.corruptions)} if run.corruptions else {})
