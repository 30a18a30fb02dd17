"""`fit`, `validate` and `flops`, on LightningCLI."""

import inspect
import pkgutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

from neurobust.callbacks import KNNProbe, Robustness
from neurobust.callbacks.batches import ImageCallback
from neurobust.callbacks.termination import TERMINATED
from neurobust.cli.arguments import TRACKED, CommandLine, class_names_in
from neurobust.cli.flops import training_cost
from neurobust.cli.parser import NOISE, Parser
from neurobust.cli.run_folder import SaveConfig, callbacks_for, listed, run_folder
from neurobust.data import ImageData, datasets, own, published  # noqa: F401  # so that --data takes bare class names
from neurobust.errors import InputError
from neurobust.notices import quiet_lightning, quiet_writers
from neurobust.runtime.settings import OWN_PACKAGES, arguments_of, class_path, describe, is_own, record
from neurobust.stock import Pretrained
from neurobust.storage import SafeCheckpointIO, checkpoints
from neurobust.storage.state_dicts import StateDict
from neurobust.training.method import Method
from neurobust.training.resuming import adapt_data

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "inference_mode": False,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


def run(arguments: list[str]) -> None:
    """Runs `fit`, `validate`, or `flops`, which takes the arguments of `fit`."""
    line = CommandLine(arguments)
    sys.path.append(str(Path.cwd()))  # a user's own model is usually in a file here
    with checkpoints.trusting(line.named_classes()), quiet_lightning(), quiet_writers():
        try:
            _CLI(line).run()
        except MisconfigurationException as error:
            raise InputError(str(error)) from error
        except SIGTERMException:  # Lightning's own status is 0, which a script would take for a finished run
            raise SystemExit(TERMINATED) from None


class _CLI(LightningCLI):
    model: Method
    datamodule: ImageData

    def __init__(self, line: CommandLine) -> None:
        self._line, self._stage = line, "fit" if line.fitting else "validate"
        super().__init__(
            Method,
            ImageData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=line.for_parser(),
            save_config_callback=SaveConfig,
            save_config_kwargs={"save_to_log_dir": False},
            parser_class=Parser,
            parser_kwargs={"prog": f"neurobust {line.command}"},
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Robustness, "robustness")
        parser.add_class_arguments(KNNProbe, "knn")
        parser.add_argument(
            "--weights",
            type=str | None,
            help="A plain state dict for the network: of your own class, named by --model.network, or saved by the "
            "AKOrN or OPL authors' code. Or a checkpoint or a bundled model, such as cnn-mnist. validate attacks "
            "these weights, and fit starts a new run from them.",
        )
        parser.add_argument(
            "--monitor",
            type=str | None,
            help="The metric that picks best.ckpt, such as val/robust_accuracy. An accuracy is maximised, and any "
            "other metric minimised. The default is val/accuracy, and val/loss in pretraining.",
        )
        parser.add_argument("--trust", action="append", help="A class of your own that a checkpoint may instantiate.")
        given = self.subcommands()[self._stage] | {"weights_only"}
        self._stage_arguments = parser.add_method_arguments(Trainer, self._stage, skip={*given})

    def instantiate_classes(self) -> None:
        """Reads and checks every input, and only then makes the run's folder."""
        config = self.config
        try:
            self.datamodule = self.parser.instantiate(Namespace(data=config.data), instantiate_groups=False).data
            # A stock model decides how pictures are read, and any other takes its shape from them.
            if not (stock := class_path(Pretrained) in class_names_in(config.model.as_dict())):
                self._adapt_data(self.datamodule)
            if self._line.checkpoint is None and not stock:
                _replace_defaults(config.model, self.datamodule.shape_settings())
            _replace_defaults(config.robustness.corruptions, {"root": str(self.datamodule.root)})
            self.config_init = self.parser.instantiate(config, instantiators=[(_recording, nn.Module, True)])
            self.model = self.config_init.model
            if stock:
                self.datamodule.match_model(next(part for part in self.model.modules() if isinstance(part, Pretrained)))
                self._adapt_data(self.datamodule, stock=True)
            self._give_weights()
            self.config_init.robustness.command = ["neurobust", *self._line.words]
            if self._line.command != "flops":
                self._build_trainer(self.config_init.trainer)
        except (ValueError, TypeError) as error:
            if str(error).startswith(NOISE):  # a constructor's error, with a list of types and the whole config
                self.parser.error(str(error).partition("\nGiven value type")[0], error)
            raise InputError(str(error)) from error

    def _adapt_data(self, data: ImageData, stock: bool = False) -> None:
        """Decides the order of the classes and the images to score, and reads those."""
        line, classes = self._line, class_names_in(self.config.model.as_dict())
        loads_its_own = not (line.fitting or all(name.split(".")[0] in OWN_PACKAGES for name in classes))
        if line.checkpoint is not None:
            adapt_data(line.checkpoint, data, line.fitting)
        elif isinstance(line.weights, StateDict) or loads_its_own or stock:
            data.expect_foreign_weights(line.fitting)
        data.setup(self._stage)

    def _give_weights(self) -> None:
        self.model.match_classes(self.datamodule, self._line.fitting)
        self.model.check_fits(self.datamodule)
        if (stored := self._line.checkpoint) is not None:
            self.model.check_checkpoint(stored, self.datamodule, self._line.fitting)
            checkpoints.load_weights(self.model, stored.weights, stored.path)
        elif isinstance(self._line.weights, checkpoints.Checkpoint):
            self.model.start_from(self._line.weights.path)
        elif self._line.weights is not None:
            self.model.import_weights(self._line.weights, self._line.fitting)
        elif self._line.fitting:
            self.model.start_fresh()
        else:
            network = arguments_of(self.model).get("network", self.model)
            published = isinstance(network, Pretrained) and network.pretrained  # a user's may load its own weights too
            if is_own(type(network)) and network.state_dict() and not published:
                raise InputError("validate needs --ckpt_path or --weights, or this model's weights would be random.")

    def _build_trainer(self, given: Namespace) -> None:
        if self._line.fitting:
            if given.precision is None and not given.plugins:
                self.config.trainer.precision = given.precision = self.model.default_precision(given.accelerator)
            self.model.tracking = describe({name: self.config_init[name] for name in ("robustness", "knn", *TRACKED)})
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._stage}-{type(self.model).__name__}"
        with run_folder(Path(given.default_root_dir or ".").expanduser() / name) as folder:
            board = TensorBoardLogger(folder, name="", version="", default_hp_metric=False)
            loggers = given.logger is not False and [board, *listed(given.logger)]
            callbacks = callbacks_for(self.config_init, self.datamodule, self._line.fitting, folder)
            self.trainer = self.instantiate_trainer(default_root_dir=folder, logger=loggers, callbacks=callbacks)
            for callback in callbacks:
                if isinstance(callback, ImageCallback):  # it refuses a model that it has no use for
                    callback.setup(self.trainer, self.model, self._stage)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a plugin of the user's stays
            self.trainer.strategy.checkpoint_io = SafeCheckpointIO()

    def run(self) -> None:
        if self._line.command == "flops":
            print(training_cost(self.model, self.datamodule, self.config_init.trainer))
            return
        arguments = {name: self.config_init[name] for name in self._stage_arguments}
        robustness = self.config_init.robustness
        if not self._line.fitting and (robustness.time_limit or robustness.mean is not None):
            # The model's own pass over the test set would know of neither. The report has the clean accuracy.
            vars(self.model)["validation_step"] = lambda *_: None
        getattr(self.trainer, self._stage)(self.model, datamodule=self.datamodule, weights_only=True, **arguments)
        for callback in self.trainer.checkpoint_callbacks if self.trainer.is_global_zero else ():
            if (path := Path(getattr(callback, "best_model_path", ""))).is_file():
                print(f"Checkpoint: {path}")


def _recording(cls: type, *args: Any, **arguments: Any) -> Any:
    """Builds a module so that checkpoints can rebuild it, also when it is a user's own."""
    instance = cls(*args, **arguments)
    record(instance, arguments)
    return instance


def _replace_defaults(config: Any, values: Mapping[str, Any]) -> None:
    """Sets the named arguments, at any depth of a class's config, that the user left at their defaults."""
    if not isinstance(config, Namespace) or "init_args" not in config:
        return
    parameters = inspect.signature(pkgutil.resolve_name(config.class_path)).parameters
    for name, given in vars(config.init_args).items():
        if name in values and name in parameters:
            default = parameters[name].default
            default = None if default is inspect.Parameter.empty else default  # as the parser fills an untyped one
            if given in (default, list(default) if isinstance(default, tuple) else default):
                config.init_args[name] = values[name]
        _replace_defaults(given, values)
