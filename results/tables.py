"""Rewrites the tables of the README and docs/results.md from the records in this folder.

python results/tables.py

A table stands between `<!-- table NAME -->` and `<!-- end -->`. NAME is a function below.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch

from neurobust import Report
from neurobust.evaluation.statistics import estimate
from neurobust.report.record import Estimate, Evaluation
from neurobust.report.tables import Row, as_markdown

HERE = Path(__file__).parent
GPU = HERE / "gpu"  # where benchmarks/gpu.py leaves its records
PAGES = [HERE.parent / "README.md", HERE.parent / "docs" / "results.md"]
# Each model's title, and the OPL paper's clean and robust accuracy for it at 128 channels (Tables 5 and 6).
MODELS = {
    "opl": ("OPL", "86.81 / 76.63"),
    "akorn": ("AKOrN alone", "84.99 / 64.98"),
    "akorn-adam": ("AKOrN alone, tuned Adam", "84.99 / 64.98"),
    "akorn-n4": ("AKOrN alone, N = 4", "91.85 / 0.05"),
    "adversarial": ("ResNet, adversarially trained", "none"),
}
RECIPES = {"recipe-paper": "the paper's", "akorn-adam": "tuned Adam", "recipe-fast": "fast", "akorn": "fast, longer"}


def record(model: str, kind: str) -> Evaluation:
    return Report.load(HERE / "cifar10" / model / kind).typed


def plain(figure: Estimate) -> str:
    return f"{100 * figure.value:.1f}"


def with_interval(figure: Estimate) -> str:
    return f"{plain(figure)} ({100 * figure.low:.1f} to {100 * figure.high:.1f})"


def logged(run: Evaluation) -> Estimate:
    images, share = run.data.images, run.logged_accuracy
    return estimate(torch.arange(images) < round(share * images))


def agreement(run: Evaluation) -> str:
    return f"{run.probe['agreement']:z.2f}"


def cost(run: Evaluation) -> dict[str, Any]:
    """Pretraining, if any, comes first."""
    own = run.model.training_cost
    stages = [*own.sources.values(), own]
    return {
        "training images": " + ".join(f"{stage.images:,}" for stage in stages),
        "CPU minutes": " + ".join(f"{stage.cpu_seconds / 60:.1f}" for stage in stages),
    }


def headlines() -> list[Row]:
    return [
        {
            "model": title,
            "clean": plain(record(model, "clean").headline.clean),
            "the paper's protocol": with_interval(logged(record(model, "autoattack-rand"))),
            "audit": with_interval(record(model, "audit").headline.robust),
            "the paper's clean / robust": paper,
        }
        for model, (title, paper) in MODELS.items()
    ]


def training() -> list[Row]:
    runs = {model: record(model, "clean") for model in MODELS}
    return [
        {
            "model": title,
            **cost(runs[model]),
            "clean": with_interval(runs[model].headline.clean),
            "gradient agreement": agreement(runs[model]),
            "the paper's clean / robust": paper,
        }
        for model, (title, paper) in MODELS.items()
    ]


def protocol() -> list[Row]:
    runs = {title: record(model, "autoattack-rand") for model, (title, _) in MODELS.items()}
    return [
        {
            "model": title,
            "images": run.data.images,
            "clean": plain(run.headline.clean),
            "as logged": with_interval(logged(run)),
            "its images re-scored": with_interval(run.attacks[0].accuracy),
        }
        for title, run in runs.items()
    ]


def audit() -> list[Row]:
    runs = {title: record(model, "audit") for model, (title, _) in MODELS.items()}
    return [
        {
            "model": title,
            "images": run.data.images,
            "clean": plain(run.headline.clean),
            "after its first stage, PGD": plain(run.attacks[0].accuracy),
            "audit": with_interval(run.headline.robust),
            "masking warnings": len(run.warnings),
        }
        for title, run in runs.items()
    ]


def noise() -> list[Row]:
    curves = {title: record(model, "noise").curves["noise"] for model, (title, _) in MODELS.items()}
    return [
        {"model": title} | {f"{point.at:g}": plain(point.accuracy) for point in curve}
        for title, curve in curves.items()
    ]


def recipes() -> list[Row]:
    runs = {title: record(model, "clean") for model, title in RECIPES.items()}
    return [
        {"recipe": title, **cost(run), "test accuracy": plain(run.headline.clean), "agreement": agreement(run)}
        for title, run in runs.items()
    ]


def _bench(part: str) -> dict[str, dict[str, Any]]:
    """The rows that benchmarks/evaluator.py has measured."""
    return json.loads((HERE / "audit" / f"{part}.json").read_bytes())


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def honest(rows: dict[str, Any] | None = None) -> list[Row]:
    return [
        {
            "model": name.removesuffix(", L2"),
            "budget": row["threat"],
            "clean": _percent(row["clean"]),
            "AutoAttack": _percent(row["autoattack"]),
            "audit": _percent(row["audit"]["value"]),
            "AutoAttack, s": f"{row['autoattack_seconds']:.0f}",
            "audit, s": f"{row['seconds']:.1f}",
            "times faster": f"{row['autoattack_seconds'] / row['seconds']:.0f}",
            "findings": len(row["findings"]),
        }
        for name, row in (rows or _bench("honest")).items()
    ]


def hard() -> list[Row]:
    rows: dict[str, Row] = {}
    for name, row in _bench("hard").items():
        model, effort = name.split(", ")
        broken = round(row["images"] * (1 - row["audit"]["value"]))
        rows.setdefault(model, {"model": model, "hard images": row["images"]})[f"broken at {effort}"] = broken
    return list(rows.values())


def defences(part: str = "defences") -> list[Row]:
    return [
        {
            "defence": name,
            "budget": row["threat"],
            "clean": _percent(row["clean"]),
            "plain PGD": _percent(row["pgd"]),
            "by hand": _percent(row["by_hand"]),
            "audit": _percent(row["audit"]["value"]),
            "findings": ", ".join(row["findings"]) or "none",
        }
        for name, row in _bench(part).items()
    ]


def held_out() -> list[Row]:
    return defences("held_out")


def unseen() -> list[Row]:
    return defences("unseen")


def l1() -> list[Row]:
    return honest(_bench("l1"))


def minimal() -> list[Row]:
    return [
        {
            "model and norm": name,
            "attack": attack,
            "median": "none found" if row["median"] is None else f"{row['median']:.4g}",
            "passes for each image": f"{row['passes']:.0f}",
        }
        for name, attacks in _bench("minimal").items()
        for attack, row in attacks.items()
    ]


def _workflow(part: str) -> dict[str, dict[str, Any]]:
    """The rows that benchmarks/workflow.py has measured."""
    return json.loads((HERE / "workflow" / f"{part}.json").read_bytes())


def stock() -> list[Row]:
    return [
        {
            "model": name,
            "same class as its library": f"{row['same_predictions']} of {row['images']}",
            "clean": _percent(row["clean"]),
            "audit": _percent(row["audit"]),
            "findings": len(row["findings"]),
            "seconds": f"{row['seconds']:.0f}",
            "peak MiB": f"{row['peak_mib']:,}",
        }
        for name, row in _workflow("stock").items()
    ]


def memory() -> list[Row]:
    return [
        {"images": f"{row['images']:,}", "peak MiB": f"{row['peak_mib']:,}"} for row in _workflow("memory").values()
    ]


def timing() -> list[Row]:
    limited = _workflow("limit")
    return [
        {
            "model": name,
            "estimate given after, s": f"{row['estimated_after']:.0f}",
            "estimate, s": row["estimate"],
            "taken, s": f"{row['seconds']:.0f}",
            "limit, s": f"{limited[name]['limit']:.0f}",
            "taken under it, s": f"{limited[name]['seconds']:.1f}",
        }
        for name, row in _workflow("estimate").items()
    ]


def published(part: str = "published") -> list[Row]:
    return [
        {
            "model": name,
            "budget": row["threat"],
            "images": row["images"],
            "clean": _percent(row["clean"]),
            "audit": with_interval(Estimate(**row["audit"])),
            "seconds": f"{row['seconds']:.0f}",
            "findings": ", ".join(row["findings"]) or "none",
        }
        for name, row in _bench(part).items()
    ]


def akorn() -> list[Row]:
    return published("akorn")


def _on_gpu(folder: Path, part: str) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if (path := folder / f"{part}.json").exists() else {}


def gpu_machine(folder: Path = GPU) -> list[Row]:
    return [_on_gpu(folder, "machine") | {"CUDA tests": ", ".join(_on_gpu(folder, "tests").values()) or "not run"}]


def gpu_waits(folder: Path = GPU) -> list[Row]:
    counts = _on_gpu(folder, "waits").get("per step", {})
    return [{"step": kind, "waits": f"{count:.2f}"} for kind, count in counts.items()]


def gpu_speed(folder: Path = GPU) -> list[Row]:
    return [row for rows in _on_gpu(folder, "speed").values() for row in rows]


def gpu_epoch(folder: Path = GPU) -> list[Row]:
    return [{"channels": width, "seconds an epoch": f"{each:.1f}"} for width, each in _on_gpu(folder, "epoch").items()]


def gpu_audit(folder: Path = GPU) -> list[Row]:
    return honest(rows) if (rows := _on_gpu(folder, "audit")) else []


def gpu_recipe(folder: Path = GPU) -> list[Row]:
    rows = []
    for path in sorted(folder.glob("recipe/*/audit")):
        audited, rand = (Report.load(each).typed for each in (path, path.with_name("autoattack-rand")))
        stages = [*audited.model.training_cost.sources.values(), audited.model.training_cost]
        rows.append(
            {
                "model": path.parent.name,
                "training minutes": " + ".join(f"{stage.seconds / 60:.1f}" for stage in stages),
                "images": audited.data.images,
                "clean": plain(audited.headline.clean),
                "the paper's protocol": with_interval(logged(rand)),
                "audit": with_interval(audited.headline.robust),
            }
        )
    return rows


GPU_TABLES = (gpu_machine, gpu_waits, gpu_speed, gpu_epoch, gpu_audit, gpu_recipe)


def gpu_page(folder: Path) -> str:
    """All the tables that the records in this folder fill so far."""
    return "\n".join(as_markdown(rows) for table in GPU_TABLES if (rows := table(folder)))


def rewritten(page: Path) -> str:
    of_opl = (headlines, training, protocol, audit, noise, recipes)
    of_audit = (honest, hard, defences, held_out, unseen, published, akorn, l1, minimal)
    tables = {table.__name__: table for table in (*of_opl, *of_audit, stock, memory, timing, *GPU_TABLES)}
    return re.sub(
        r"(<!-- table (\w+) -->).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n\n{as_markdown(tables[found[2]]())}\n{found[3]}",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
