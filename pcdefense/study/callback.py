"""Runs the study at the end of `validate` or `test`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from neurobust.attacks import BIM, FGSM, CarliniWagner, Threat
from neurobust.callbacks.batches import ImageCallback, publish
from neurobust.callbacks.subject import subject_of
from neurobust.errors import InputError
from neurobust.evaluation import Subject, identity, statistics
from neurobust.inspection.context import Array, attacking
from neurobust.report.paths import portable
from neurobust.report.record import Data
from neurobust.runtime.jobs import Part
from neurobust.runtime.settings import at_least, describe, recorded, without
from neurobust.storage.jobs import SavedJobs
from pcdefense import filters
from pcdefense.purifier import PCnetPurifier
from pcdefense.study import counts, pictures
from pcdefense.study.adaptive import adaptive_accuracy
from pcdefense.study.examples import NO_DEFENCE, Bench, Examples, WholePGD
from pcdefense.study.record import ALL, BLUR, CARLINI, CONFIDENT, RIGHT, WRONG, Adaptive, Defence, Model, StudyRecord
from pcdefense.study.sections import StudyReport


class Study(ImageCallback):
    """The PCnet paper's study of a purifier, with plain baselines and adaptive attacks beside it.

    It writes `study.json` and `study.html` to the Trainer's log folder. The defaults are for MNIST.

    Args:
        right_images: How many images to attack of those that the purifier classifies rightly, X. If it classifies
            nothing, of all images.
        wrong_images: How many of those that it gets wrong.
        targets: Random wrong classes that C&W aims each image at. 9 is all of them, among ten.
        steps: C&W's Adam steps.
        learning_rate: Their size.
        constant: C&W's fixed weight of the error against the distance, c.
        confident_images: How many of all images C&W attacks again, for a wide margin.
        confidence: That margin, kappa.
        confident_constant: The c of that attack.
        norm: The norm of FGSM, BIM and PGD on the classifier: linf or l2.
        eps: Their budget.
        adaptive_images: How many images are attacked through each defence.
        adaptive_linf: The Linf budget of those attacks.
        adaptive_l2: Their L2 budget.
        effort: Multiplies their steps, which at 1 are the audit's.
        blur: The deviation of the Gaussian blur, in pixels.
        noise: The deviation of the noise baseline.
        seed: Fixes the choice of images and every other random one.
        batch_size: The most images in one pass. The default is 128 on a CPU and 512 on a GPU, fewer if they are large.
        resume_dir: Keeps finished work until the result is saved, so that the same study goes on after a kill. Under
            a Trainer, the default is .unfinished in its default_root_dir.
        all_baselines: Whether to try every plain filter beside the purifier. With only the Gaussian blur it is faster.

    Attributes:
        report: The latest result.
    """

    @recorded
    def __init__(
        self,
        right_images: int = 2000,
        wrong_images: int = 300,
        targets: int = 9,
        steps: int = 100,
        learning_rate: float = 0.1,
        constant: float = 1.5,
        confident_images: int = 300,
        confidence: float = 5.0,
        confident_constant: float = 10.0,
        norm: str = "l2",
        eps: float | str = 1.0,
        adaptive_images: int = 200,
        adaptive_linf: float | str = 0.1,
        adaptive_l2: float | str = 1.5,
        effort: float = 0.5,
        blur: float = 0.5,
        noise: float = 0.1,
        seed: int = 0,
        batch_size: int | None = None,
        resume_dir: str | Path | None = None,
        all_baselines: bool = True,
    ) -> None:
        at_least(1, right_images=right_images, confident_images=confident_images, adaptive_images=adaptive_images)
        at_least(1, targets=targets, batch_size=batch_size)
        at_least(0, wrong_images=wrong_images, noise=noise)
        at_least(0.001, effort=effort, blur=blur, confident_constant=confident_constant)
        self.sizes = {RIGHT: right_images, WRONG: wrong_images, ALL: right_images}
        self.confident_images, self.adaptive_images = confident_images, adaptive_images
        self.targets, self.effort, self.seed, self.batch_size = targets, effort, seed, batch_size
        self.carlini = CarliniWagner(steps, learning_rate, constant, searches=1)
        self.confident = CarliniWagner(steps, learning_rate, confident_constant, searches=1, confidence=confidence)
        self.threat = Threat.parse(norm, eps)
        self.adaptive_threats = [Threat.parse("linf", adaptive_linf), Threat.parse("l2", adaptive_l2)]
        self.baselines = {
            "box blur": filters.BoxBlur(),
            BLUR: filters.GaussianBlur(blur),
            "median": filters.MedianFilter(),
            "min": filters.MinFilter(),
            "max": filters.MaxFilter(),
            "mode": filters.ModeFilter(),
            "threshold at 0.5": filters.Threshold(),
            "Gaussian noise": filters.Noise(noise),
        }
        if not all_baselines:
            self.baselines = {BLUR: self.baselines[BLUR]}
        self.resume_dir = resume_dir
        self.report: StudyReport | None = None

    @property
    def _settings(self) -> dict[str, Any]:
        return without(describe(self)["init_args"], "resume_dir")

    def check(self, model: nn.Module, fitting: bool = False) -> None:
        if fitting:
            raise InputError("The study runs in validate, on a purifier that has been fitted.")
        if not isinstance(model, PCnetPurifier):
            raise InputError(f"The study needs a PCnetPurifier, not a {type(model).__name__}. Fit a pc/ preset.")
        if model.classifier is None:
            raise InputError("The study needs a classifier behind the purifier. Give --model.classifier.")

    def run(
        self,
        model: PCnetPurifier,
        images: Array,
        labels: Array,
        subject: Subject | None = None,
        distributed: bool = False,
        progress: bool = True,
        resume_dir: str | Path | None = None,
    ) -> StudyReport:
        """The study without a Trainer. The arguments are those of `neurobust.evaluate`."""
        self.check(model)
        subject, resume_dir = subject or Subject(), resume_dir or self.resume_dir
        lend = partial(
            attacking, seed=self.seed, batch_size=self.batch_size, distributed=distributed, progress=progress
        )
        with lend(model, images, labels, self.threat) as whole:
            lent: Any = whole.target.model
            saved = None
            if resume_dir is not None:
                key = identity.of_jobs(whole, self._settings, self.baselines)
                saved = whole.work.store = SavedJobs(Path(resume_dir).expanduser() / key)
            names = subject.names_of(whole.target.num_classes)
            bench, work = Bench(whole, lent.classifier, lent.network, self.baselines), whole.work
            order = work.once("order", lambda: torch.randperm(len(whole.labels)))
            attacks, shown = [], []
            for examples in self._examples(bench, order):
                attacks.append(counts.summarise(examples, bench.name, names))
                if len(attacks) == 1:
                    shown = work.once("pictures", partial(pictures.of, bench, examples, names))
            models = {NO_DEFENCE: lent.classifier, bench.name: lent}
            models |= {name: PCnetPurifier(lent.classifier, each) for name, each in self.baselines.items()}
            sample = whole.take(order[: self.adaptive_images])

            def defence(name: str) -> Defence:
                adaptive = []
                for threat in self.adaptive_threats:
                    with lend(models[name], *sample, threat) as context:
                        context.work.store = saved and Part(saved, identity.digest(name, threat))
                        adaptive.append(Adaptive(**adaptive_accuracy(context, self.effort)))
                clean = statistics.estimate(bench.clean.defended[name] == whole.labels)
                return Defence(name=name, clean=clean, adaptive=adaptive)

            record = StudyRecord(
                purifier=bench.name,
                classifier=type(lent.classifier).__name__,
                model=Model(
                    settings=portable(model),
                    checkpoint=portable(subject.checkpoint),
                    classifier_weights=identity.digest(lent.classifier),
                    weights_in_use=model.weights_in_use,
                ),
                data=Data(name=subject.data, split=subject.split, images=len(whole.labels)),
                settings=self._settings,
                threat=str(self.threat),
                adaptive_images=len(sample[1]),
                own_accuracy=None if (own := bench.clean.own) is None else statistics.estimate(own == whole.labels),
                defences=[defence(name) for name in bench.defences],
                attacks=attacks,
                examples=shown,
            )
        return StudyReport(record, on_saved=saved.delete if saved and work.rank == 0 else None)

    def _examples(self, bench: Bench, order: Tensor) -> Iterator[Examples]:
        groups = {ALL: order}
        if bench.clean.own is not None:
            right = (bench.clean.own == bench.context.labels)[order]
            groups = {RIGHT: order[right], WRONG: order[~right]}
        others = {"FGSM": FGSM(), "BIM": BIM(), "PGD": WholePGD(40)}
        for group, members in groups.items():
            if len(chosen := members[: self.sizes[group]]):
                yield bench.aim(CARLINI, group, self.carlini, chosen, self.targets)
                yield from (bench.attack(name, group, attack, chosen) for name, attack in others.items())
        yield bench.aim(CONFIDENT, ALL, self.confident, order[: self.confident_images], self.targets)

    def use(self, trainer: Trainer, model: Any, images: Tensor, labels: Tensor) -> None:
        distributed, progress = trainer.world_size > 1, trainer.progress_bar_callback is not None
        subject = subject_of(trainer, model)
        self.report = self.run(model, images, labels, subject, distributed, progress, self.unfinished(trainer))
        publish(trainer, self.report)
