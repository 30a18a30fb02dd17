"""Makes the records behind docs/pcnet.md: the studies in results/pcnet, and the audits in results/mnist.

python results/purifier_runs.py DATA_ROOT [NAME ...]

A name is a table of `neurobust reproduce pcnet/NAME`, or a bundled model. Finished steps are not repeated.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from neurobust.cli.steps import Step, last_step
from pcdefense.paper import TABLES

HERE = Path(__file__).parent
BUNDLED = ("cnn-mnist", "pcnet-mnist", "mixture-mnist")
_MNIST = {"right_images": 500, "wrong_images": 200, "confident_images": 100}
_CIFAR10 = {"right_images": 1000, "wrong_images": 200, "confident_images": 200}
_BLUR_ALONE = {"all_baselines": False}
# The settings that make each study shorter than its preset's, by table and classifier.
STUDIES = {
    "mnist": {"CNN": _MNIST, "FCnet": _MNIST},
    "cifar10": {"CNN": _CIFAR10, "FCnet": _CIFAR10 | _BLUR_ALONE},
    "mixture": {"CNN": _MNIST | {"wrong_images": 0} | _BLUR_ALONE},
    "sparse-coder": {"CNN": _CIFAR10 | {"right_images": 500} | _BLUR_ALONE},
}


def keep(last: Step, path: Path, **left_out: Any) -> None:
    for step in last.outstanding():
        print(step, flush=True)
        step.run()
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(last.report.record | left_out, separators=(",", ":"))
    path.write_text(f"{text}\n", encoding="utf-8")


def study(name: str, runs: Path, data: list[str]) -> None:
    for classifier, figure in {figure.evaluation.name: figure for figure in TABLES[f"pcnet/{name}"]}.items():
        settings = STUDIES[name][classifier].items()
        fewer = [word for key, value in settings for word in (f"--trainer.callbacks.{key}", json.dumps(value))]
        last = last_step(figure, 0, runs, data, {"validate": fewer})
        keep(last, HERE / "pcnet" / f"{name}-{classifier.lower()}.json", examples=[])


def audit(name: str, runs: Path, data: list[str]) -> None:
    words = ("validate", "--ckpt_path", name, "--robustness.name", name, "--robustness.images", "1000", *data)
    keep(Step(runs, "validate", words), HERE / "mnist" / name / "report.json", gallery=[], per_image=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("names", nargs="*", default=[*STUDIES, *BUNDLED], metavar="NAME")
    parser.add_argument("--runs", type=Path, default=Path("runs/pcnet"))
    options = parser.parse_args()
    if unknown := set(options.names) - {*STUDIES, *BUNDLED}:
        parser.error(f"{min(unknown)} is none of {', '.join([*STUDIES, *BUNDLED])}")
    for name in options.names:
        (study if name in STUDIES else audit)(name, options.runs, ["--data.root", str(options.data_root.resolve())])


if __name__ == "__main__":
    main()
