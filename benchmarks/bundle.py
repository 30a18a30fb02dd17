"""Turns a checkpoint into bundled weights: no optimiser, and no path of the machine that trained it.

python benchmarks/bundle.py runs/RUN/best.ckpt NAME --half
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import neurobust
from neurobust import assets
from neurobust.storage import checkpoints
from neurobust.storage.files import replacing

KEPT = ("epoch", "global_step", "pytorch-lightning_version", "neurobust")
IN_PLACE_OF_PATHS = {"root": "data", "pretrained": None, "tracking": {}}  # recipes stay, among the sources


def portable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: IN_PLACE_OF_PATHS[key] if key in IN_PLACE_OF_PATHS else portable(value[key]) for key in value}
    return value


def bundle(source: Path, target: Path, half: str | None = None) -> None:
    """Tensors whose names begin with `half` are stored in float16. They become float32 again as they are loaded."""
    neurobust.load(source)  # refuses what would not classify
    saved = checkpoints.read_tensors(source)
    weights = saved["state_dict"]
    for name, tensor in weights.items():
        if half is not None and name.startswith(half) and tensor.is_floating_point():
            weights[name] = tensor.half()
            if not weights[name].isfinite().all():
                raise neurobust.InputError(f"{name} does not fit in float16.")
    with replacing(target) as file:
        torch.save({**{key: portable(saved[key]) for key in KEPT}, "state_dict": weights}, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("name", help="what neurobust.load will call it")
    parser.add_argument("--half", nargs="?", const="", metavar="PREFIX", help="store all, or these, in float16")
    options = parser.parse_args()
    bundle(options.checkpoint, assets.FOLDER / f"{options.name}.ckpt", options.half)
    for name, path in assets.bundled().items():
        print(f"{name}: {path.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
