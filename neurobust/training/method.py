"""What every trainable method shares: self-describing checkpoints, a check of the data, and metrics."""

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol, Self, cast, runtime_checkable

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor, nn
from torchmetrics import MeanMetric

from neurobust.callbacks.cost import CostMeter, with_sources
from neurobust.callbacks.divergence import DivergenceCheck
from neurobust.callbacks.repeatable import RepeatableKernels
from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.runtime.devices import worth_a_look
from neurobust.runtime.products import cpu_multiplies, has_avx512
from neurobust.runtime.seeds import derive_seed
from neurobust.runtime.settings import arguments_of, describe, without
from neurobust.storage import checkpoints
from neurobust.storage.checkpoints import COST, FORMAT_VERSION, KEY
from neurobust.storage.plugin import AtomicCheckpointIO
from neurobust.storage.state_dicts import StateDict
from neurobust.training import resuming


@runtime_checkable
class Large(Protocol):
    """A network that trains faster in bfloat16."""

    def suits_bfloat16(self, attacked: bool) -> bool:
        """Whether it learns as well in it, with or without an adversary."""


class Method(LightningModule):
    """Base of neurobust's LightningModules. Subclasses put `@recorded` on `__init__`.

    Attributes:
        gives_logits: Whether `forward` classifies images, and so can be attacked.
        bfloat16_on_cpu: Whether `fit` chooses bf16-mixed on a CPU with AVX-512 and bfloat16 too, as on a GPU.
        monitors: The logged metrics that can pick the best checkpoint, the default first.
        sources: The recipes of other checkpoints that this module took weights from.
        class_names: What the logits stand for, if that is known. Data is matched to them by name.
        tracking: The settings by which the command watches this fit. A run that it resumes goes on with them.
    """

    gives_logits = True
    bfloat16_on_cpu = False
    monitors: tuple[str, ...] = ("val/accuracy", "val/loss", "val/robust_accuracy")

    def __init__(self) -> None:
        super().__init__()
        self.means = nn.ModuleDict()
        self.sources: dict[str, Any] = {}
        self.class_names: Sequence[str] | None = None
        self.tracking: dict[str, Any] = {}
        self._parent: dict[str, Any] | None = None  # the recipe of the weights, until a fit makes its own
        self._origin: dict[str, Any] = {}
        self._training_set: int | str | None = None
        self._resumed_at, self._meter = 0, CostMeter()

    def default_precision(self, accelerator: Any, attacked: bool = False) -> str:
        """The default of `fit`: bf16-mixed if the device has it and the networks' `suits_bfloat16(attacked)` agree."""
        answers = [part.suits_bfloat16(attacked) for part in self.modules() if isinstance(part, Large)]
        cuda = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
        if cuda and torch.cuda.is_available():
            pays = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            cpu = accelerator in ("auto", "cpu") or isinstance(accelerator, CPUAccelerator)
            pays = cpu and self.bfloat16_on_cpu and has_avx512() and cpu_multiplies(torch.bfloat16)
        return "bf16-mixed" if self.automatic_optimization and answers and all(answers) and pays else "32-true"

    def training_flops(self, shape: Sequence[int]) -> int:
        """The cost of one training step on one image of this shape, for `neurobust flops`."""
        raise InputError(f"A {type(self).__name__} does not count its FLOPs. Classifiers and pretraining do.")

    @property
    def weights_in_use(self) -> str | None:
        """Which weights `forward` uses, if there was a choice. Reports state it."""
        return None

    def provenance(self) -> dict[str, Any]:
        """What a report says about where the weights came from, as arguments of its `Subject`."""
        return {**self._origin, COST: with_sources(self._meter.totals, self.sources)}

    @classmethod
    def config_for(cls, saved: StateDict) -> dict[str, Any] | None:
        """The arguments that a file of `--weights` reveals, if it is in a layout that only this class knows."""
        return None

    def import_weights(self, saved: StateDict, fitting: bool = True) -> None:
        """Takes the weights of a file that neurobust did not save."""
        raise InputError(f"--weights is for the network of a classifier, not for a {type(self).__name__}.")

    def start_from(self, checkpoint: str | Path) -> None:
        """Takes the weights of a checkpoint or a bundled model, for a new fit."""
        self.inherit(stored := checkpoints.read(checkpoint))
        checkpoints.load_weights(self, stored.weights, stored.path)

    def inherit(self, stored: checkpoints.Checkpoint) -> None:
        """Keeps what a checkpoint knows about the weights that it gave."""
        self.sources, self._parent = {**stored.run["sources"], **self.sources}, stored.recipe
        self.class_names = stored.class_names
        recipe = without({**stored.recipe, "sources": self.sources}, COST)
        network = describe(arguments_of(self).get("network"))  # flags may have changed it since, as `draws` does
        self._origin = {"training": {**recipe, "network": network}, "training_seed": stored.run["seed"]}
        self._meter.totals, self._training_set = stored.run.get(COST), recipe["training_set"]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **replacements: Any
    ) -> Self:
        """Rebuilds the module from its checkpoint, with the safe loader."""
        with checkpoints.trusting([cls]):
            model = checkpoints.read(checkpoint_path).restore(**replacements)
        if not isinstance(model, cls):
            raise InputError(f"{checkpoint_path} holds a {type(model).__name__}, not a {cls.__name__}.")
        return model if map_location is None else model.to(map_location)

    def setup(self, stage: str) -> None:
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a plugin of the user's stays
            self.trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if (data := self._data()) is not None:
            self.match_classes(data, stage == "fit")
            self.check_fits(data)

    def match_classes(self, data: ImageData, fitting: bool) -> None:
        """Gives the data's labels the order of the logits."""
        with suppress(InputError) if fitting else nullcontext():  # a new fit can learn other classes
            if self.class_names:
                data.match_classes(self.class_names)

    def check_fits(self, data: ImageData) -> None:
        """Refuses data whose images or classes are not those that the networks were built for."""
        for module in self.modules():
            for name, value in data.shape_settings().items():
                built = arguments_of(module).get(name, value)
                if (list(built) if isinstance(built, tuple) else built) != value:
                    raise InputError(f"This {type(module).__name__} has {name} = {built}, but the data needs {value}.")

    def on_fit_start(self) -> None:
        self.start_fresh()
        if self._parent is not None:  # those weights become a source, and their own sources are listed under them
            own = {name: each for name, each in self.sources.items() if each != self._parent["sources"].get(name)}
            self.sources, self._parent, self._origin, self._meter.totals = own | {"weights": self._parent}, None, {}, {}
        self._training_set = None
        if (data := self._data()) is not None:
            self.class_names, self._training_set = data.contents.class_names, resuming.training_checksum(data)
        if not self.training:  # as `load` leaves it, and Lightning would
            self.train()
        if self._resumed_at or self.trainer.world_size > 1:
            # One seed would replay the first epoch's draws after a resume, and give all ranks the same ones.
            torch.manual_seed(derive_seed(int(torch.randint(2**31, ())), self._resumed_at, self.global_rank))

    def start_fresh(self) -> None:
        """Reads starting weights from elsewhere, unless the module already has its own."""

    def configure_callbacks(self) -> list[Callback]:
        return [RepeatableKernels(), DivergenceCheck(), self._meter] if self.trainer.state.fn == "fit" else []

    def validation_step(self, batch: Sequence[Tensor], index: int) -> None:
        with torch.autocast(batch[0].device.type, enabled=False):  # clean and attacked figures need one arithmetic
            self.evaluate_batch("test" if self.trainer.testing else "val", *batch)

    test_step = validation_step

    def evaluate_batch(self, stage: str, images: Tensor, labels: Tensor) -> Any:
        """Logs the metrics of a validation or test batch."""
        self.score(stage, self(images), labels)

    def score(self, stage: str, logits: Tensor, labels: Tensor) -> Tensor:
        """Logs a batch's cross-entropy and accuracy, and returns the former."""
        losses = F.cross_entropy(logits.float(), labels, reduction="none")
        self.log_mean(f"{stage}/loss", losses)
        self.log_mean(f"{stage}/accuracy", logits.argmax(1) == labels)
        return losses.mean()

    def log_mean(self, name: str, values: Tensor) -> None:
        """Logs the mean of one value per image: by step in training, else over all batches and ranks."""
        values, shown = values.detach().float(), name.endswith(("/loss", "/accuracy", "/energy"))
        if self.trainer.training:
            self.log(name, of_step := values.mean())
            # With `prog_bar`, Lightning would wait for a GPU at every step.
            if shown and (worth_a_look(self.global_step, self.device) or self.trainer.is_last_batch):
                self.trainer.progress_bar_metrics[name] = of_step.item()
            return
        if name not in self.means:
            with torch.inference_mode(False):  # the metric outlives this loop
                self.means[name] = MeanMetric(nan_strategy="disable").to(self.device)
        mean = cast(MeanMetric, self.means[name])
        mean.update(values)
        self.log(name, mean, prog_bar=shown, metric_attribute=f"means.{name}")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        DivergenceCheck.before_saving(self)
        trainer = {name: getattr(self.trainer, name) for name in resuming.TRAINER_SETTINGS}
        trainer["gradient_clip_algorithm"] = getattr(trainer["gradient_clip_algorithm"], "value", None)
        data, seed = self._data(), os.environ.get("PL_GLOBAL_SEED")  # where seed_everything leaves it
        facts = data and resuming.facts_about(data)
        run: dict[str, Any] = {"trainer": trainer, "seed": seed and int(seed), "data": facts, "sources": self.sources}
        run |= {COST: self._meter.totals or None, "training_set": self._training_set, "tracking": self.tracking}
        checkpoint[KEY] = describe({"format_version": FORMAT_VERSION, "model": self, "data": data, "run": run})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.read(self.trainer.ckpt_path or "The checkpoint", checkpoint)
        fitting = self.trainer.state.fn == "fit"
        self.check_checkpoint(stored, self._data(), fitting)
        self.inherit(stored)
        if (data := self._data()) is not None:
            self.match_classes(data, fitting)
        if fitting:
            resuming.apply_settings(checkpoint, stored, arguments_of(self))
            self._resumed_at, self._parent = checkpoint["global_step"], None

    def check_checkpoint(self, stored: checkpoints.Checkpoint, data: ImageData | None, fitting: bool) -> None:
        """Refuses a checkpoint that cannot be resumed, or fairly scored on this data."""
        if fitting:
            resuming.check_resumable(stored, arguments_of(self))
        if data is not None:
            resuming.adapt_data(stored, data, fitting)
            resuming.check_data(stored, data)

    def _data(self) -> ImageData | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ImageData) else None
