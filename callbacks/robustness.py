"""Tracks robustness during `fit`, and writes a report in `validate` and `test`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from neurobust.attacks import Attack, Threat
from neurobust.callbacks.batches import ImageCallback, first_loader, publish
from neurobust.callbacks.subject import own_data, subject_of
from neurobust.callbacks.termination import terminable
from neurobust.data import CIFAR10C, ImageData
from neurobust.data.batches import check_order
from neurobust.data.store import ImageStore
from neurobust.errors import InputError
from neurobust.evaluation import corruption_accuracy, evaluate
from neurobust.evaluation.suites import suite_for
from neurobust.inspection.context import attacking
from neurobust.inspection.frozen import left_training, training
from neurobust.report import Report
from neurobust.runtime.jobs import from_every_rank
from neurobust.runtime.settings import at_least, recorded
from neurobust.stock.normalisation import check_normalisation
from neurobust.threats import Norm

_NOT_MEASURED = -1.0  # below any accuracy, so that no checkpoint is kept for a figure from an earlier epoch


class Robustness(ImageCallback):
    """Attacks the first validation or test images, and logs `val/robust_accuracy` or `test/robust_accuracy`.

    It leaves the model and the random generators as they were, so training runs the same with or without it.

    Args:
        attacks: A suite (audit, quick, minimal, pgd, autoattack, autoattack-rand, or a paper's) or a dict of
            attacks. The default is quick in fit, else audit.
        norm: linf, l2, l1, or a Norm of your own.
        eps: The budget, such as 8/255. The default is 8/255 (linf), 0.5 (l2) or 12 (l1); on MNIST 0.1, 1.5 or 10.
        images: How many images to attack. The default is 256 in fit, else all.
        every_n_epochs: In fit, attack after every this many epochs (1 by default) and the last validation. 0 is never.
        seed: Fixes every random choice of the attacks and the scoring.
        effort: Multiplies the steps and queries of audit, quick, minimal and pgd.
        draws: Draws of a random model that each image is scored on.
        eps_sweep: Outside fit, further budgets at which to run the attacks, for a curve.
        steps_sweep: Outside fit, numbers of steps at which to run PGD, for a curve.
        corruptions: Outside fit, corrupted test images to score as well.
        batch_size: The most images in one pass. The default is 128 on a CPU and 512 on a GPU, fewer if they are large.
        name: The model's name in the report.
        resume_dir: Outside fit, keeps finished work until the end, so that the same command goes on after a kill.
            The default is .unfinished in the Trainer's default_root_dir.
        noise_sweep: Outside fit, standard deviations of Gaussian noise at which to measure accuracy, for a curve.
        mean: With std, for a model that expects (images - mean) / std. The budget stays in pixels.
        std: One value, or one for each channel.
        time_limit: Seconds for each evaluation. The report has the best bound that fitted, and says if it was cut.
        targets: The class that attacks must reach: one for all the images that are attacked, or one for each.
        quantize: Keeps every attacked image in 8 bits, so that it survives a PNG file.

    Attributes:
        report: The latest result.
        command: The command line that reports state.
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
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        time_limit: float | None = None,
        targets: int | Sequence[int] | None = None,
        quantize: bool = False,
    ) -> None:
        attacks = attacks.lower() if isinstance(attacks, str) else attacks
        suite_for("pgd" if attacks is None else attacks, Threat.parse(norm, eps, targets is not None))
        for budget in (eps, *eps_sweep):
            self.norm = Threat.parse(norm, budget).norm
        at_least(0, every_n_epochs=every_n_epochs, noise_sweep=min(noise_sweep, default=None))
        at_least(1, images=images, draws=draws, batch_size=batch_size, steps_sweep=min(steps_sweep, default=None))
        at_least(0.001, effort=effort, time_limit=time_limit)
        check_normalisation(mean, std)
        self.mean, self.std, self.time_limit = mean, std, time_limit
        self.attacks, self.eps, self.images, self.every_n_epochs = attacks, eps, images, every_n_epochs
        self.seed, self.corruptions, self.name, self.resume_dir = seed, corruptions, name, resume_dir
        self._always: dict[str, Any] = {"effort": effort, "draws": draws, "time_limit": time_limit}
        self._always |= {"targets": targets, "quantize": quantize}
        self._calling: dict[str, Any] = {"batch_size": batch_size, "mean": mean, "std": std}
        self._sweeps: dict[str, Any] = {"eps_sweep": eps_sweep, "steps_sweep": steps_sweep, "noise_sweep": noise_sweep}
        self.report: Report | None = None
        self.command: Sequence[str] | None = None
        self._normalised: bool | None = None
        self._unlogged: Report | None = None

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

    def unpack(self, batch: Any) -> tuple[Tensor, Any]:
        """A loader must give the model's own steps what it expects, so with `mean` and `std` it may have normalised."""
        images, labels = super().unpack(batch)
        if self._normalised is None:
            self._normalised = self.mean is not None and bool(images.min() < 0 or images.max() > 1)
        if self._normalised:
            mean, std = (torch.as_tensor(each).view(-1, 1, 1).cpu() for each in (self.mean, self.std))
            images = images.cpu().float() * std + mean
            levels = (255 * images).round().clamp(0, 255) / 255
            images = torch.where((images - levels).abs() < 1e-5, levels, images)  # undoes the rounding
        return images, labels

    def preview(self, trainer: Trainer, model: LightningModule, batch: Any) -> None:
        """Outside fit, also refuses a model that cannot be attacked."""
        super().preview(trainer, model, batch)
        if trainer.state.fn != TrainerFn.FITTING and self._seen is not None:
            images, labels = self.unpack(batch)
            with attacking(model, images[:16], labels[:16], Threat.parse(self.norm, None), self.seed, **self._calling):
                pass

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Outside fit, it reads a split of our own data modules itself, and so need not wait for the loop."""
        super().on_validation_epoch_start(trainer, pl_module)
        self._normalised = self._unlogged = None
        check_order(first_loader(trainer), self._always["targets"])
        if trainer.state.fn != TrainerFn.FITTING and (data := own_data(trainer)[0]):
            batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
            split, self._seen = (loader := first_loader(trainer)).dataset, None
            in_loop = (
                trainer.strategy.broadcast(batches[0]) * (loader.batch_size or data.batch_size) * trainer.world_size
            )
            count = min(self.images or len(split), len(split), in_loop)
            with terminable(trainer):
                self._measure(trainer, pl_module, split.subset(slice(count)), None)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting and self._seen is None and self.every_n_epochs != 0 and not trainer.sanity_checking:
            pl_module.log("val/robust_accuracy", _NOT_MEASURED, logger=False, rank_zero_only=True)
        super().on_validation_epoch_end(trainer, pl_module)
        if self._unlogged is not None:
            self._log(trainer, pl_module, self._unlogged)

    def use_stored(self, trainer: Trainer, model: LightningModule, images: ImageStore, labels: Tensor) -> None:
        self._measure(trainer, model, images, labels)

    def _measure(self, trainer: Trainer, model: LightningModule, images: Any, labels: Tensor | None) -> None:
        with training(self._left_training):  # Lightning has switched them off
            earlier, report = self.report, self._evaluate(trainer, model, images, labels)
        self.report = self._unlogged = report
        if trainer.state.fn != TrainerFn.FITTING:
            publish(trainer, report)
        elif report.warnings and not (earlier and earlier.warnings):
            rank_zero_info(f"\nWARNING: {report.warnings[0]}")
        if trainer.world_size > 1:
            from_every_rank(None)  # saving many images is slow, and a rank that left now would end the others
        if report.typed.stopped == "interrupted":
            raise KeyboardInterrupt

    def _log(self, trainer: Trainer, model: LightningModule, report: Report) -> None:
        stage, fitting = "test" if trainer.testing else "val", trainer.state.fn == TrainerFn.FITTING
        headline = {} if report.robust_accuracy is None else {f"{stage}/robust_accuracy": report.robust_accuracy}
        headline |= {} if report.target_success is None else {f"{stage}/target_success": report.target_success}
        # `validate` returns only what is meant for a logger. In fit, it goes there with the curves, at their step.
        model.log_dict(headline, logger=False if fitting else None, rank_zero_only=True)
        curves = {
            **(headline if fitting else {}),
            "robustness/clean_accuracy": report.clean_accuracy,
            "robustness/gradient_agreement": report.gradient_agreement,
            **({"robustness/masking_warnings": len(report.warnings)} if report.typed.checked else {}),
            **{f"robustness/{row.name}": row.accuracy.value for row in report.typed.attacks},
        }
        for logger in trainer.loggers:
            logger.log_metrics(curves, step=trainer.global_step)

    def _evaluate(self, trainer: Trainer, model: LightningModule, images: Any, labels: Tensor | None) -> Report:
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
            subject=replace(subject_of(trainer, model, self.name), command=self.command),
            resume_dir=None if fitting else self.unfinished(trainer),
            distributed=distributed,
            progress=trainer.progress_bar_callback is not None,
            **self._always,
            **self._calling,
            **({} if fitting else self._sweeps),
        )
        if self.corruptions is not None and not fitting and not report.typed.stopped:
            parts = ((kind, severity, *split[:]) for kind, severity, split in self.corruptions.parts())
            report.corruptions = corruption_accuracy(model, parts, self.seed, distributed, **self._calling)
        return report
