"""Reads AKOrN weights in the key layout of its authors' code."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from neurobust.checkpoints import read_tensors
from neurobust.errors import InputError

_RENAMED = {
    r"conv0\.": "stem.",
    r"out\.": "head.",
    r"layers\.(\d+)\.2\.c_norm\.": r"oscillators.\1.drive_norm.",
    r"layers\.(\d+)\.2\.connectivity\.": r"oscillators.\1.coupling.",
    r"layers\.(\d+)\.2\.omg\.omg_param": r"oscillators.\1.rotation",
    r"layers\.(\d+)\.3\.0\.invconv\.": r"readouts.\1.pairs.",
    r"layers\.(\d+)\.3\.0\.bias": r"readouts.\1.bias",
    r"layers\.(\d+)\.3\.1\.fn\.fn\.(\d)\.fn\.": r"readouts.\1.residual.\2.",
    r"layers\.(\d+)\.3\.2\.fn\.": r"readouts.\1.output.",
}
_PREFIXES = ("ema_model.", "ema_model.0.", "0.", "")  # averaged weights, a slow encoder's backbone, a bare model


def translate(source: str | Path | Mapping[str, Any]) -> dict[str, Tensor]:
    """Finds the AKOrN in a file or state dict and gives its weights our names."""
    name = "The state dict" if isinstance(source, Mapping) else str(source)
    saved = source if isinstance(source, Mapping) else read_tensors(source)
    saved = saved.get("model_state_dict", saved)
    prefix = next((prefix for prefix in _PREFIXES if f"{prefix}conv0.weight" in saved), None)
    if prefix is None:
        raise InputError(f"{name} holds no AKOrN in its authors' layout: it has no conv0.weight.")
    weights = {}
    for key, value in ((k.removeprefix(prefix), v) for k, v in saved.items() if k.startswith(prefix)):
        if key == "gamma":
            if (value != 1).any():
                raise InputError(f"{name} has gamma = {value.tolist()}; only gamma = 1 is supported.")
        elif transition := re.fullmatch(r"layers\.(\d+)\.0\.[01]\.(\w+)", key):  # saved twice, as .0 and .1
            weights[f"transitions.{int(transition[1]) - 1}.{transition[2]}"] = value
        elif pattern := next((pattern for pattern in _RENAMED if re.match(pattern, key)), None):
            weights[re.sub(pattern, _RENAMED[pattern], key, count=1)] = value
        else:
            raise InputError(f"{name} holds {key}, which an AKOrN with convolutional coupling does not have.")
    return weights


def architecture(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The settings that the shapes of translated weights reveal."""
    channels, in_channels = weights["stem.weight"].shape[:2]
    return {
        "channels": channels,
        "in_channels": in_channels,
        "layers": sum(key.endswith(".rotation") for key in weights),
        "num_classes": len(weights["head.weight"]),
        "shared_rotation": weights["oscillators.0.rotation"].ndim == 1,
    }
