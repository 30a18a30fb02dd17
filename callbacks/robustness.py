"""Tracks robustness during `fit`, and writes a report in `validate` and `test`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from neurobust.attacks import Attack, Threat
from neurobust.callbacks.batches import ImageCallback, first_loader, publish
from neurobust.callbacks.subject import own_data, subject_of
from neurobust.data import CIFAR10C, ImageData
from neurobust.data.images import check_limits
from neurobust.errors import InputError
from neurobust.evaluation import corruption_accuracy, evaluate
from neurobust.evaluation.suites import suite_for
from neurobust.inspection.context import attacking
from neurobust.inspection.frozen import left_training, training
from neurobust.report import Report
from neurobust.runtime.settings import at_least, recorded
from neurobust.threats import Norm

_NOT_MEASURED = -1.0  # below any accuracy, so that no checkpoint is kept for a figure from an earlier epoch


class Robustness(ImageCallback):
    """Attacks the first validation or test images, and logs `val/robust_accuracy` or `test/robust_accuracy`.

    It leaves the model and the random generators as they were, so training runs the same with or without it.

    Args:
        attacks: A suite (audit, quick, pgd, autoattack, autoattack-rand, or a paper's) or a dict of attacks. The
            default is quick in fit, else audit.
        norm: linf, l2, or a Norm of your own.
        eps: The budget, such as 8/255. The default is 8/255 (linf) or 0.5 (l2), and on MNIST 0.1 or 1.5.
        images: How many images to attack. The default is 256 in fit, else all.
        every_n_epochs: In fit, attack after every this many epochs (1 by default) and the last validation. 0 is never.
        seed: Fixes every random choice of the attacks and the scoring.
        effort: Multiplies the steps and queries of audit, quick and pgd.
        draws: Draws of a random model that each image is scored on.
        eps_sweep: Outside fit, further budgets at which to run the attacks, for a curve.
        steps_sweep: Outside fit, numbers of steps at which to run PGD, for a curve.
        corruptions: Outside fit, corrupted test images to score as well.
        batch_size: The most images in one pass. The default is 128 on a CPU and 512 on a GPU, fewer if they are large.
        name: The model's name in the report.
        resume_dir: Outside fit, keeps finished work until the end, so that the same command goes on after a kill.
            The default is .unfinished in the Trainer's default_root_dir.
        noise_sweep: Outside fit, standard deviations of Gaussian noise at which to measure accuracy, for a curve.

    Attributes:
        report: The latest result.
    """

    images_in_fit = 256

    @recorded
    def __init__(
        self,
        attacks: str | dict[str, Attack] | None = None,
        norm: Norm | str = "linf",
        eps: float | str | None = None,
        images: int | None = None,
        every_n_epochs: int | None = None,
        seed: int = 0,
        effort: float = 1.0,
        draws: int = 20,
        eps_sweep: Sequence[float | str] = (),
        steps_sweep: Sequence[int] = (),
        corruptions: CIFAR10C | None = None,
        batch_size: int | None = None,
        name: str | None = None,
        resume_dir: str | Path | None = None,
        noise_sweep: Sequence[float] = (),
    ) -> None:
        attacks = attacks.lower() if isinstance(attacks, str) else attacks
        suite_for("pgd" if attacks is None else attacks, Threat.parse(norm, eps))
        for budget in (eps, *eps_sweep):
            self.norm = Threat.parse(norm, budget).norm
        at_least(0, every_n_epochs=every_n_epochs, noise_sweep=min(noise_sweep, default=None))
        at_least(1, images=images, draws=draws, batch_size=batch_size, steps_sweep=min(steps_sweep, default=None))
        at_least(0.001, effort=effort)
        self.attacks, self.eps, self.images, self.every_n_epochs = attacks, eps, images, every_n_epochs
        self.seed, self.corruptions, self.name, self.resume_dir = seed, corruptions, name, resume_dir
        self._always: dict[str, Any] = {"effort": effort, "draws": draws, "batch_size": batch_size}
        self._sweeps: dict[str, Any] = {"eps_sweep": eps_sweep, "steps_sweep": steps_sweep, "noise_sweep": noise_sweep}
        self.report: Report | None = None

    def check(self, model: LightningModule, fitting: bool = False) -> None:
        if not getattr(model, "gives_logits", True) and (self.every_n_epochs != 0 or not fitting):
            raise InputError(f"{type(model).__name__} classifies nothing to attack. Fine-tune it first.")
        if self.corruptions is not None and not fitting:
            self.corruptions.check()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._left_training = left_training(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        has_images = not isinstance(data, ImageData) or len(data.evaluation_split()[1])
        if self.every_n_epochs != 0 and not (trainer.enable_validation and has_images):
            raise InputError("Tracking robustness in fit needs validation images. Hold some out of the training set.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.every_n_epochs != 0 and self.report is None:
            rank_zero_warn("Robustness was never measured: training ended before a validation at which it was due.")

    def preview(self, trainer: Trainer, model: LightningModule, batch: Any) -> None:
        """Outside fit, also refuses a model that cannot be attacked, and more images than the memory holds."""
        super().preview(trainer, model, batch)
        if trainer.state.fn == TrainerFn.FITTING:
            return
        if own_data(trainer)[0]:
            total = len(first_loader(trainer).dataset)
            check_limits("Set --robustness.images lower", (min(self.images or total, total), *batch[0].shape[1:]), 4)
        threat, batch_size = Threat.parse(self.norm, None), self._always["batch_size"]
        with attacking(model, batch[0][:16], batch[1][:16], threat, self.seed, batch_size=batch_size):
            pass

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._seen is None and self.every_n_epochs != 0 and not trainer.sanity_checking:
            pl_module.log("val/robust_accuracy", _NOT_MEASURED, logger=False, rank_zero_only=True)
        super().on_validation_epoch_end(trainer, pl_module)

    def use(self, trainer: Trainer, model: LightningModule, images: Tensor, labels: Tensor) -> None:
        with training(self._left_training):  # Lightning has switched them off
            earlier, report = self.report, self._evaluate(trainer, model, images, labels)
        self.report, stage = report, "test" if trainer.testing else "val"
        headline = {} if report.robust_accuracy is None else {f"{stage}/robust_accuracy": report.robust_accuracy}
        model.log_dict(headline, logger=False, rank_zero_only=True)
        curves = {
            **headline,
            "robustness/clean_accuracy": report.clean_accuracy,
            "robustness/gradient_agreement": report.gradient_agreement,
            "robustness/masking_warnings": len(report.warnings),
            **{f"robustness/{row.name}": row.accuracy.value for row in report.typed.attacks},
        }
        for logger in trainer.loggers:
            logger.log_metrics(curves, step=trainer.global_step)
        if trainer.state.fn != TrainerFn.FITTING:
            publish(trainer, report)
        elif report.warnings and not (earlier and earlier.warnings):
            rank_zero_info(f"\nWARNING: {report.warnings[0]}")

    def _evaluate(self, trainer: Trainer, model: LightningModule, images: Tensor, labels: Tensor) -> Report:
        fitting, distributed = trainer.state.fn == TrainerFn.FITTING, trainer.world_size > 1
        data, _ = own_data(trainer)
        report = evaluate(
            model,
            images,
            labels,
            ("quick" if fitting else "audit") if self.attacks is None else self.attacks,
            self.norm,
            data.usual_eps.get(self.norm.name) if data and self.eps is None else self.eps,
            self.seed,
            data.pool() if data else None,
            subject=subject_of(trainer, model, self.name),
            resume_dir=None if fitting else self.resume_dir or Path(trainer.default_root_dir, ".unfinished"),
            distributed=distributed,
            progress=trainer.progress_bar_callback is not None,
            **self._always,
            **({} if fitting else self._sweeps),
        )
        if self.corruptions is not None and not fitting:
            parts = ((kind, severity, *split[:]) for kind, severity, split in self.corruptions.parts())
            report.corruptions = corruption_accuracy(model, parts, self.seed, distributed, self._always["batch_size"])
        return report
