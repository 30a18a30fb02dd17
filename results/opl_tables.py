"""The tables on OPL, from the records that opl_runs.py puts in results/cifar10."""

import torch
from cells import HERE, percent, read, with_interval
from opl_runs import DRIVES

from neurobust import Report
from neurobust.evaluation.statistics import estimate
from neurobust.report.record import Estimate, Evaluation
from neurobust.report.tables import Row

FAMILY = {"opl-cifar10": "opl-cifar10"} | {f"drive-{drive}": f"drive gain {drive}" for drive in DRIVES}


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


def _figures(model: str, afresh: bool = False) -> Row:
    return {
        "clean": percent(clean(model)),
        "the paper's protocol": with_interval(by_protocol(model)),
        **({"its images scored afresh": with_interval(rescored(model))} if afresh else {}),
        "audit": with_interval(audited(model)),
    }


def headlines() -> list[Row]:
    titles = {
        "opl-cifar10": "OPL, mildly chaotic (opl-cifar10)",
        "drive-8": "The same, made strongly chaotic (drive gain 8)",
        "adversarial": "ResNet, adversarially trained",
    }
    return [{"model": title, **_figures(model)} for model, title in titles.items()]


def family() -> list[Row]:
    rows = [
        {"model": title, "signal share": f"{signal_share(model):.5f}", **_figures(model, afresh=True)}
        for model, title in FAMILY.items()
    ]
    return [*rows, {"model": "ResNet, adversarially trained", "signal share": "", **_figures("adversarial", True)}]


TABLES = {table.__name__: table for table in (headlines, family)}
