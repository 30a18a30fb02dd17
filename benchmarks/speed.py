"""Times neurobust against the plain baseline, in turn and in one process, and prints a Markdown table.

python benchmarks/speed.py
python benchmarks/speed.py --tasks gradient finetuning --channels 128 --oscillator-dim 2 --batch 32
"""

import argparse
import itertools
import json
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import tasks
import torch
from measuring import compare

from neurobust.report.tables import Row
from neurobust.storage.files import replacing

_WITH_MODEL = ("gradient", "finetuning", "pretraining", "fit", "attack")
_VIEWS = ("finetuning_views", "pretraining_views")
_EPOCH = 50_000
_COLUMNS = ("task", "channels", "N", "batch", "ours, s", "plain, s", "ratio", "ours, MB", "plain, MB")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tasks", nargs="+", choices=_VIEWS + _WITH_MODEL, default=_VIEWS + _WITH_MODEL)
    parser.add_argument("--channels", type=int, nargs="+", default=[16, 64, 128])
    parser.add_argument("--oscillator-dim", type=int, nargs="+", default=[2, 4])
    parser.add_argument(
        "--batch",
        nargs="+",
        default=["1", "training"],
        help="numbers, or `training`: on a GPU 512, or 128 to attack; on a CPU 128, or 8 to attack",
    )
    parser.add_argument("--patience", type=float, help="seconds after which a job is not repeated: 20, or 1 on a GPU")
    parser.add_argument("--out", type=Path, help="a JSON file to add the rows to, such as results/speed/cpu.json")
    return parser


def _sizes(task: str, batches: Sequence[str], papers_model: bool, gpu: bool) -> Iterator[tuple[int, int]]:
    """The batch of each row, and the steps of a fit."""
    training = (128 if gpu else 8) if task == "attack" else (512 if gpu else 128)
    for batch in batches:
        if batch != "training":
            least = 2 if task.startswith("pretraining") else 1  # the projector's BatchNorm needs two images
            yield max(int(batch), least), 100
        else:
            yield training, (_EPOCH // training if papers_model else 3) if gpu else 10


def rows(arguments: Sequence[str] | None = None) -> Iterator[Row]:
    options = _parser().parse_args(arguments)
    device, gpu = torch.device(options.device), options.device == "cuda"
    patience = (1 if gpu else 20) if options.patience is None else options.patience
    logging.disable(logging.INFO)
    for task in options.tasks:
        models = [(0, 0)] if task in _VIEWS else itertools.product(options.channels, options.oscillator_dim)
        for channels, n in models:
            for batch, steps in _sizes(task, options.batch, (channels, n) == (128, 2), gpu):
                with tempfile.TemporaryDirectory() as folder:
                    case = tasks.Case(channels, n, batch, steps, device, Path(folder))
                    results = compare(getattr(tasks, task)(case), device, patience)
                plain = results.pop("plain")
                for name, ours in results.items():
                    times = f"{ours.seconds:.3g}", f"{plain.seconds:.3g}", f"{plain.seconds / ours.seconds:.2f}"
                    peaks = f"{ours.peak / 1e6:,.0f}", f"{plain.peak / 1e6:,.0f}"
                    yield dict(zip(_COLUMNS, (name, channels or "", n or "", batch, *times, *peaks), strict=True))


def main(arguments: Sequence[str] | None = None) -> None:
    out = _parser().parse_args(arguments).out
    print(f"| {' | '.join(_COLUMNS)} |\n" + "|---" * len(_COLUMNS) + "|")
    for row in rows(arguments):
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
        if out is not None:
            earlier = json.loads(out.read_bytes()) if out.exists() else []
            with replacing(out) as file:
                file.write(json.dumps([*earlier, row], indent=1).encode())


if __name__ == "__main__":
    main()
