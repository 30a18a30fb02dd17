"""Finds a network's weights in a file that another program saved."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from neurobust.errors import InputError
from neurobust.storage.checkpoints import KEY, load_weights, read_tensors

_CONTAINERS = ("model_state_dict", "state_dict", "model", "model_state", "net")
_AVERAGE = "ema_model."
_WRAPPERS = ("module.", "_orig_mod.", "model.", "net.", "network.")  # of DataParallel, torch.compile and Lightning


@dataclass(frozen=True)
class StateDict:
    """Tensors by name.

    Attributes:
        name: Where they came from, for messages and reports.
        averaged: Whether they are the moving average that an EMA wrapper kept.
    """

    tensors: dict[str, Tensor]
    name: str
    averaged: bool = False

    @classmethod
    def read(cls, source: str | Path | Mapping[str, Any], name: str = "The state dict") -> "StateDict":
        """Takes a bare state dict or one inside a dict, and from an EMA wrapper the averaged weights."""
        name = name if isinstance(source, Mapping) else str(source)
        saved = source if isinstance(source, Mapping) else read_tensors(source)
        if KEY in saved:
            raise InputError(f"{name} is a neurobust checkpoint. Open it with neurobust.load.")
        saved = next((saved[key] for key in _CONTAINERS if isinstance(saved.get(key), Mapping)), saved)
        found = cls({str(key): value for key, value in saved.items() if isinstance(value, Tensor)}, name)
        if not found.tensors:
            raise InputError(f"{name} holds no state dict, bare or under {', '.join(_CONTAINERS)}.")
        average = found.under(_AVERAGE)
        return replace(average, averaged=True) if average.tensors else found

    def under(self, prefix: str) -> "StateDict":
        """The part whose names begin so, without that beginning."""
        part = {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}
        return replace(self, tensors=part)

    def unwrapped(self, wanted: Collection[str]) -> "StateDict":
        """Drops the prefixes that wrappers put on every name, until one of the `wanted` names appears."""
        if self.tensors.keys().isdisjoint(wanted):
            for inner in map(self.under, _WRAPPERS):
                if len(inner.tensors) == len(self.tensors) > 0:
                    return inner.unwrapped(wanted)
        return self

    def load_into(self, network: nn.Module) -> None:
        """Loads the tensors strictly, under this network's names if wrappers are all that differs."""
        load_weights(network, self.unwrapped(network.state_dict().keys()).tensors, self.name)
