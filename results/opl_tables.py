"""The tables on OPL, from the records that opl_runs.py puts in results/cifar10."""

from statistics import geometric_mean

import torch
from cells import HERE, percent, read, with_interval
from opl_runs import DRIVES, PAPERS_EPOCHS, SEEDS, V2

from neurobust import Report
from neurobust.evaluation.statistics import estimate
from neurobust.report.record import Estimate, Evaluation
from neurobust.report.tables import Row

FAMILY = {"opl-cifar10": "opl-cifar10"} | {f"drive-{drive}": f"drive gain {drive}" for drive in DRIVES}
_CONTROL = "ResNet, adversarially trained"


def record(model: str, kind: str) -> Evaluation:
    return Report.load(HERE / "cifar10" / model / kind).typed


def clean(model: str) -> Estimate:
    return record(model, "clean").headline.clean


def logged(run: Evaluation) -> Estimate:
    images, share = run.data.images, run.logged_accuracy
    return estimate(torch.arange(images) < round(share * images))


def by_protocol(model: str) -> Estimate:
    return logged(record(model, "autoattack-rand"))


def rescored(model: str) -> Estimate:
    return record(model, "autoattack-rand").headline.robust


def audited(model: str) -> Estimate:
    return record(model, "audit").headline.robust


def signal_share(model: str) -> float:
    return read(f"cifar10/{model}/clean/dynamics")["signal_share"]


def _chaos(model: str) -> Row:
    growth = geometric_mean(read(f"cifar10/{model}/clean/dynamics")["growth_per_step"])
    return {"growth": f"{growth:.2f}", "signal share": f"{signal_share(model):.5f}"}


def _figures(model: str, afresh: bool = False) -> Row:
    return {
        "clean": percent(clean(model)),
        "the paper's protocol": with_interval(by_protocol(model)),
        **({"its images scored afresh": with_interval(rescored(model))} if afresh else {}),
        "audit": with_interval(audited(model)),
    }


def _audit(model: str) -> Row:
    return {"clean": percent(clean(model)), "audit": with_interval(audited(model))}


def _kept(run: Evaluation, after: Estimate | None = None) -> str:
    """The share of the clean accuracy on its images that is left: by its headline, unless another figure is given."""
    return percent((after or run.headline.robust).value / run.headline.clean.value)


def headlines() -> list[Row]:
    titles = {
        V2: f"OPL, strongly chaotic ({V2})",
        "opl-cifar10": "OPL, smaller and mildly chaotic (opl-cifar10)",
        "adversarial": _CONTROL,
    }
    return [{"model": title, **_figures(model)} for model, title in titles.items()]


def v2_attacks() -> list[Row]:
    def row(title: str, kind: str, as_logged: bool = False) -> Row:
        run = record(V2, kind)
        after = logged(run) if as_logged else run.headline.robust
        return {
            "attack": title,
            "images": run.data.images,
            "clean, on these images": percent(run.headline.clean),
            "under attack": with_interval(after),
            "share kept": _kept(run, after),
            "gradients for each image": f"{run.cost.backward / run.data.images:,.0f}",
        }

    return [
        row("PGD, 20 steps with EoT 5", "pgd"),
        row("AutoAttack-rand, as it logs itself", "autoattack-rand", as_logged=True),
        row("AutoAttack-rand, its images scored afresh", "autoattack-rand"),
        row("the audit", "audit"),
    ]


def family() -> list[Row]:
    rows = [{"model": title, **_chaos(model), **_figures(model, True)} for model, title in (FAMILY | {V2: V2}).items()]
    return [*rows, dict.fromkeys(rows[0], "") | {"model": _CONTROL, **_figures("adversarial", True)}]


def pretraining() -> list[Row]:
    def knn(seed: int) -> str:
        *_, last = read(f"cifar10/pretraining-{seed}/fit/curves")["val/knn_accuracy"].values()
        return percent(last)

    def row(start: str, model: str, seed: int, before: str = "") -> Row:
        return {"start": start, "seed": seed, "kNN before fine-tuning": before, **_audit(f"{model}-{seed}")}

    pretrained = [row("X-PhiNet", "opl", seed, knn(seed)) for seed in SEEDS]
    return [*pretrained, *(row("random weights", "alone", seed) for seed in SEEDS)]


def papers_way() -> list[Row]:
    return [
        {
            "epochs": epochs,
            **_chaos(model := f"paper-{epochs}"),
            **_audit(model),
            "share kept, audit": _kept(record(model, "audit")),
            "share kept, PGD": _kept(record(model, "pgd")),
            **{f"ResNet, {name}": figure for name, figure in _audit(f"resnet-{epochs}").items()},
        }
        for epochs in PAPERS_EPOCHS
    ]


TABLES = {table.__name__: table for table in (headlines, v2_attacks, family, pretraining, papers_way)}
