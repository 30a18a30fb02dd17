"""Measures the way from a stock model to a report: its time and memory, its estimate, and its time limit.

python benchmarks/workflow.py --data DIR --photos DIR [PART[:ROW] ...]

Each part writes its rows to results/workflow/PART.json, and passes over those that are there unless --again is given.
Every row is measured in a process of its own. Peak memory needs Linux.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import neurobust
from neurobust.attacks import FGSM
from neurobust.cli import main as command

Row = dict[str, Any]
Rows = Iterator[tuple[str, Callable[[], Row]]]
RECORDS = Path(__file__).parents[1] / "results" / "workflow"
STOCK = ("timm/resnet18.a1_in1k", "google/vit-base-patch16-224")
BUNDLED = ("cnn-mnist", "pcnet-mnist", "mixture-mnist", "opl-cifar10")


def usage(start: float) -> Row:
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(time.process_time(), 1),
        "peak_mib": peak // 1024,
        "threads": torch.get_num_threads(),
    }


def own_predictions(name: str, files: list[Path]) -> list[int]:
    """The classes by each library's own recipe, with nothing of neurobust's."""
    pictures = [Image.open(file).convert("RGB") for file in files]
    if not name.startswith("timm/"):
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        model, process = AutoModelForImageClassification.from_pretrained(name), AutoImageProcessor.from_pretrained(name)
        return [int(model(**process(each, return_tensors="pt")).logits.argmax()) for each in pictures]
    import timm

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    process = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return [int(model(process(each)[None]).argmax()) for each in pictures]


def stock_row(name: str, photos: Path) -> Row:
    with tempfile.TemporaryDirectory() as runs:
        start, data = time.perf_counter(), ["--data", "ImageFolder", "--data.root", str(photos)]
        command(["validate", "--model", name, *data, "--robustness.eps", "4/255", "--trainer.default_root_dir", runs])
        used, report = usage(start), neurobust.Report.load(next(Path(runs).glob("*/report.json")))
    rows = report.record["per_image"]
    files = [next(file for file in photos.rglob("*") if file.as_posix().endswith(each)) for each in rows["source"]]
    same = sum(
        ours == theirs for ours, theirs in zip(rows["clean_prediction"], own_predictions(name, files), strict=True)
    )
    figures = {"clean": report.clean_accuracy, "audit": report.robust_accuracy, "same_predictions": same}
    return {"images": len(files), **figures, "findings": [each.kind for each in report.findings], **used}


class Noise(Dataset[tuple[torch.Tensor, int]]):
    """8-bit images of 224 pixels, made when they are asked for."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randint(256, (3, 224, 224), generator=torch.Generator().manual_seed(index)) / 255, 0


def memory_row(count: int) -> Row:
    """The model gets every image right, so that each is attacked and its candidate stored and saved."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 14 * 14, 2)).eval()
    model[-1].bias.data[0] += 0.6
    start, attacks = time.perf_counter(), {"FGSM": FGSM()}
    report = neurobust.evaluate(model, DataLoader(Noise(count), 32), attacks=attacks, eps="16/255", progress=False)
    with tempfile.TemporaryDirectory() as folder:
        report.save(folder)
    return {"images": count, "clean": report.clean_accuracy, "robust": report.robust_accuracy, **usage(start)}


class Listener(io.StringIO):
    """Notes when the estimate is written, and what it is."""

    heard: tuple[float, int] | None = None

    def write(self, text: str) -> int:
        if found := re.search(r"Estimated time: \D+([\d:]+)", text):
            parts = reversed(found[1].split(":"))
            self.heard = time.perf_counter(), sum(int(part) * 60**place for place, part in enumerate(parts))
        return len(text)


def time_row(name: str, root: Path, images: int, limit: float | None) -> Row:
    from neurobust.data import CIFAR10, MNIST

    data, model = (CIFAR10 if "cifar" in name else MNIST)(root), neurobust.load(name)
    split, settings = data.test_split.subset(slice(images)), {"unlabelled": data.pool(), "time_limit": limit}
    with contextlib.redirect_stderr(listener := Listener()):
        evaluate, start = neurobust.evaluate, time.perf_counter()
        report = evaluate(model, split, eps=data.usual_eps.get("linf"), **settings)
    row = {"images": report.typed.data.images, "robust": report.robust_accuracy, **usage(start)}
    if limit is not None:
        return row | {"asked_for": len(split), "limit": limit, "stopped": report.typed.stopped}
    when, estimate = listener.heard or (start, None)
    return row | {"estimate": estimate, "estimated_after": round(when - start, 1)}


def stock(args: argparse.Namespace) -> Rows:
    """One command for each model, on a folder of photographs at Linf 4/255."""
    return ((name, partial(stock_row, name, args.photos)) for name in STOCK)


def memory(args: argparse.Namespace) -> Rows:
    return ((f"{count} images", partial(memory_row, count)) for count in (500, 5000))


def estimate(args: argparse.Namespace) -> Rows:
    return ((name, partial(time_row, name, args.data, args.images, None)) for name in BUNDLED)


def limit(args: argparse.Namespace) -> Rows:
    """On all 10,000 test images."""
    return ((name, partial(time_row, name, args.data, 10_000, args.limit)) for name in BUNDLED)


def main() -> None:
    parts = {part.__name__: part for part in (stock, memory, estimate, limit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {', '.join(parts)}; the default is all")
    parser.add_argument("--data", type=Path, default="data", help="holds MNIST and CIFAR-10, or receives them")
    parser.add_argument("--photos", type=Path, default="photos", help="holds a folder for each ImageNet class")
    parser.add_argument("--images", type=int, default=1000, help="of each run whose time is estimated")
    parser.add_argument("--limit", type=float, default=30, help="the time limit, in seconds")
    parser.add_argument("--again", action="store_true", help="also measure the rows that have a record")
    parser.add_argument("--out", type=Path, default=RECORDS)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for part, _, only in (each.partition(":") for each in args.parts):
        if part not in parts:
            parser.error(f"{part} is none of {', '.join(parts)}")
        path = args.out / f"{part}.json"
        known = json.loads(path.read_bytes()) if path.exists() else {}
        for name, measure in parts[part](args):
            if name.startswith(only) and (args.again or name not in known):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    known[name] = process.submit(measure).result()
                print(f"## {name}: {known[name]}\n", flush=True)
                path.write_text(json.dumps(known, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
