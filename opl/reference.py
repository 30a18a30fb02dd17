"""Reads AKOrN weights in the key layout of its authors' code."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from neurobust.errors import InputError
from neurobust.storage.state_dicts import StateDict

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
_STEM = "conv0.weight"
_IN_ENCODER = "0."  # a saved slow encoder has its projector under 1.


def _backbone(saved: StateDict) -> StateDict:
    saved = saved.unwrapped([_STEM, _IN_ENCODER + _STEM])
    return saved if _STEM in saved.tensors else saved.under(_IN_ENCODER)


def holds(saved: StateDict) -> bool:
    """Whether there is an AKOrN in its authors' layout."""
    return {_STEM, "layers.0.2.c_norm.weight"} <= _backbone(saved).tensors.keys()


def is_encoder(saved: StateDict) -> bool:
    """Whether the AKOrN was saved from pretraining, and so has learned no classes."""
    return holds(saved) and _STEM not in saved.unwrapped([_STEM]).tensors


def translate(source: StateDict | str | Path | Mapping[str, Any]) -> dict[str, Tensor]:
    """Finds the AKOrN in a file or state dict and gives its weights our names."""
    saved = source if isinstance(source, StateDict) else StateDict.read(source)
    name, tensors = saved.name, _backbone(saved).tensors
    if _STEM not in tensors:
        raise InputError(f"{name} holds no AKOrN in its authors' layout: it has no conv0.weight.")
    weights = {}
    for key, value in tensors.items():
        if key == "gamma":
            if (value != 1).any():
                raise InputError(f"{name} has gamma = {value.tolist()}; only gamma = 1 is supported.")
        elif transition := re.fullmatch(r"layers\.(\d+)\.0\.[01]\.(\w+)", key):  # saved twice, as .0 and .1
            weights[f"transitions.{int(transition[1]) - 1}.{transition[2]}"] = value
        elif pattern := next((pattern for pattern in _RENAMED if re.match(pattern, key)), None):
            weights[re.sub(pattern, _RENAMED[pattern], key, count=1)] = value
        else:
            raise InputError(f"{name} holds {key}, which an AKOrN with convolutional coupling does not have.")
    if missing := {"head.weight", "oscillators.0.rotation"} - weights.keys():
        raise InputError(f"{name} is not a whole AKOrN: nothing in it gives {' or '.join(sorted(missing))}.")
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
