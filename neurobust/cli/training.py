"""`fit`, `validate` and `flops`, on LightningCLI."""

import inspect
import pkgutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

import opl  # noqa: F401  # imported so that --model and --data take bare class names
import pcdefense  # noqa: F401
from neurobust.callbacks import KNNProbe, Robustness
from neurobust.cli.arguments import CommandLine
from neurobust.cli.flops import training_cost
from neurobust.cli.importing import import_weights
from neurobust.cli.parser import Parser
from neurobust.cli.precision import default_precision
from neurobust.cli.run_folder import RunFolder
from neurobust.data import ImageData, own, published  # noqa: F401
from neurobust.errors import InputError
from neurobust.notices import quiet_lightning
from neurobust.runtime.settings import is_own, record
from neurobust.storage import SafeCheckpointIO, checkpoints
from neurobust.training.method import Method

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "inference_mode": False,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


def run(arguments: list[str]) -> None:
    """Runs `fit`, `validate`, or `flops`, which takes the arguments of `fit`."""
    counting = arguments[0] == "flops"
    line = CommandLine.read(["fit", *arguments[1:]] if counting else arguments)
    sys.path.append(str(Path.cwd()))  # a user's own model is usually in a file here
    with checkpoints.trusting(line.named_classes()), quiet_lightning():
        try:
            (_Counting if counting else _CLI)(line)
        except MisconfigurationException as error:
            raise InputError(str(error)) from error
        except SIGTERMException:  # Lightning's own status is 0, which a script would take for a finished run
            raise SystemExit(128 + signal.SIGTERM) from None


class _CLI(LightningCLI):
    model: Method
    datamodule: ImageData

    def __init__(self, line: CommandLine) -> None:
        self._line = line
        super().__init__(
            Method,
            ImageData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=line.for_parser(),
            parser_class=Parser,
            parser_kwargs={"prog": "neurobust"},
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        stock = LightningCLI.subcommands()
        return {name: stock[name] | {"weights_only"} for name in ("fit", "validate")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Robustness, "robustness")
        parser.add_class_arguments(KNNProbe, "knn")
        parser.add_argument(
            "--weights",
            type=str | None,
            help="A plain state dict for the network: of your own class, named by --model.network, or saved by the "
            "AKOrN or OPL authors' code. validate attacks these weights, and fit starts from them.",
        )
        parser.add_argument(
            "--monitor",
            type=str | None,
            help="The metric that picks best.ckpt, such as val/robust_accuracy. An accuracy is maximised, and any "
            "other metric minimised. The default is val/accuracy, and val/loss in pretraining.",
        )
        parser.add_argument("--trust", action="append", help="A class of your own that a checkpoint may instantiate.")

    def _parse_ckpt_path(self) -> None:
        """The stock method lets a checkpoint beat the command line. Ours has come in as the first config."""

    def instantiate_classes(self) -> None:
        """Reads and checks every input, and only then makes the run's folder."""
        assert self.subcommand is not None
        config, parser = self.config[self.subcommand], self._parser(self.subcommand)
        try:
            self.datamodule = parser.instantiate(Namespace(data=config.data), instantiate_groups=False).data
            self.datamodule.setup(self.subcommand)
            if self._line.checkpoint is None:
                _replace_defaults(config.model, self.datamodule.shape_settings())
            _replace_defaults(config.robustness.corruptions, {"root": str(self.datamodule.root)})
            self.config_init = self.parser.instantiate(self.config, instantiators=[(_recording, nn.Module, True)])
            built = self.config_init[self.subcommand]
            self.model = built.model
            self._check_model()
            if self.subcommand == "fit" and built.trainer.precision is None and not built.trainer.plugins:
                precision = default_precision(self.model, built.trainer.accelerator)
                config.trainer.precision = built.trainer.precision = precision
            self._prepare_run(self.subcommand, built)
        except (ValueError, TypeError) as error:
            raise InputError(str(error)) from error

    def _prepare_run(self, command: str, built: Namespace) -> None:
        with RunFolder(command, built, self.model, self.datamodule) as folder:
            self.trainer = self._instantiate_trainer({**built.trainer, **folder.trainer_settings}, folder.callbacks)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a plugin of the user's stays
            self.trainer.strategy.checkpoint_io = SafeCheckpointIO()

    def _check_model(self) -> None:
        self.model.check_fits(self.datamodule)
        if (stored := self._line.checkpoint) is not None:
            self.model.check_checkpoint(stored, self.datamodule, self.subcommand == "fit")
            checkpoints.load_weights(self.model, stored.weights, stored.path)
        elif self._line.weights is not None:
            import_weights(self.model, self._line.weights, self.subcommand == "fit")
        elif self.subcommand == "fit":
            self.model.start_fresh()
        else:
            network = getattr(self.model, "network", self.model)
            if is_own(type(network)) and network.state_dict():  # a user's may load its own weights
                raise InputError("validate needs --ckpt_path or --weights, or this model's weights would be random.")

    def fit(self, **arguments: Any) -> None:
        self.trainer.fit(**arguments, weights_only=True)
        if self.trainer.is_global_zero:
            saved = [Path(getattr(callback, "best_model_path", "")) for callback in self.trainer.checkpoint_callbacks]
            print("".join(f"Checkpoint: {path}\n" for path in saved if path.is_file()), end="")

    def validate(self, **arguments: Any) -> None:
        self.trainer.validate(**arguments, weights_only=True)


class _Counting(_CLI):
    """Builds what `fit` would, and prints its cost. It trains nothing and writes nothing."""

    def _prepare_run(self, command: str, built: Namespace) -> None:
        print(training_cost(self.model, self.datamodule, built.trainer))

    def _run_subcommand(self, subcommand: str) -> None:
        pass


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
