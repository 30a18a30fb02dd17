"""The tables on OPL, from the records in results/cifar10."""

from typing import Any

import torch
from cells import HERE, percent, with_interval

from neurobust import Report
from neurobust.evaluation.statistics import estimate
from neurobust.report.record import Estimate, Evaluation
from neurobust.report.tables import Row

# Each model's title, and the OPL paper's clean and robust accuracy for it at 128 channels (Tables 5 and 6).
MODELS = {
    "opl": ("OPL", "86.81 / 76.63"),
    "akorn": ("AKOrN alone", "84.99 / 64.98"),
    "akorn-adam": ("AKOrN alone, exact gradient", "84.99 / 64.98"),
    "akorn-n4": ("AKOrN alone, N = 4", "91.85 / 0.05"),
    "adversarial": ("ResNet, adversarially trained", "none"),
}


def record(model: str, kind: str) -> Evaluation:
    return Report.load(HERE / "cifar10" / model / kind).typed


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
            "clean": percent(record(model, "clean").headline.clean),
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
            "clean": percent(run.headline.clean),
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
            "clean": percent(run.headline.clean),
            "after its first stage, PGD": percent(run.attacks[0].accuracy),
            "audit": with_interval(run.headline.robust),
            "masking warnings": len(run.warnings),
        }
        for title, run in runs.items()
    ]


TABLES = {table.__name__: table for table in (headlines, training, protocol, audit)}
