"""The tables of docs/pcnet.md, from the records in results/pcnet and results/mnist."""

from collections.abc import Callable
from functools import cache, partial

from cells import HERE, percent, read, with_interval

from neurobust import Report
from neurobust.papers import Figure
from neurobust.report.record import Estimate
from neurobust.report.tables import Row
from pcdefense import StudyReport, paper
from pcdefense.study.figures import PHASES, figures_of
from pcdefense.study.record import CARLINI, CONFIDENT, RIGHT, WRONG, Share, StudyRecord

DATA = {"mnist": "MNIST", "cifar10": "CIFAR-10"}
CLASSIFIERS = ("FCnet", "CNN")
HEADLINES = {
    "classifier's accuracy": "accuracy of the classifier",
    "purifier's own accuracy": "accuracy of the PCnet's own class",
    f"{CARLINI}, {RIGHT}: restored": "restored, from classified images",
    f"{CARLINI}, {RIGHT}: restored, of all errors": "the same, counting all errors",
    f"{CARLINI}, {WRONG}: restored": "restored, from misclassified images",
    f"{CARLINI}, {RIGHT}: purifier is right": "PCnet's own class is right, from classified images",
    f"{CARLINI}, {WRONG}: purifier is right": "PCnet's own class is right, from misclassified images",
}


@cache
def study(name: str, classifier: str = "CNN") -> StudyRecord:
    return StudyReport.load(HERE / "pcnet" / f"{name}-{classifier.lower()}.json").typed


def _percent(figure: Estimate | Share) -> str:
    return percent(figure if isinstance(figure, Estimate) else figure.count / figure.of)


def _ours(data: str, figure: Figure) -> str:
    return f"{figures_of(study(data, figure.evaluation.name))[figure.name].value:.1f}"


def _listed(data: str, classifier: str) -> dict[str, Figure]:
    return {figure.name: figure for figure in paper.TABLES[f"pcnet/{data}"] if figure.evaluation.name == classifier}


def headlines() -> list[Row]:
    columns = {
        f"{title}, {classifier}": {
            name: f"{_ours(data, figure)} ({figure.paper})" for name, figure in _listed(data, classifier).items()
        }
        for data, title in DATA.items()
        for classifier in CLASSIFIERS
    }
    return [
        {"ours (the paper's)": title} | {column: cells.get(name) for column, cells in columns.items()}
        for name, title in HEADLINES.items()
    ]


def errors() -> list[Row]:
    """The paper's Table 4."""
    rows: dict[tuple[str, str], dict[str, object]] = {}
    for data, title in DATA.items():
        for classifier in CLASSIFIERS:
            listed = _listed(data, classifier)
            for attempts in (name.partition(": ")[0] for name in listed if name.endswith(PHASES["attacked"])):
                figures = [listed[f"{attempts}: {phase}"] for phase in PHASES.values()]
                row = rows.setdefault((data, attempts), {"data": title, "attack, images": attempts})
                row[f"{classifier}, ours"] = " / ".join(_ours(data, figure) for figure in figures)
                row[f"{classifier}, the paper"] = " / ".join(str(figure.paper) for figure in figures)
    return list(rows.values())


def _defence(run: StudyRecord, name: str, title: str) -> Row:
    """The first attack is C&W on the images that the study's purifier classifies, or on all if it has no classes."""
    defence = next(each for each in run.defences if each.name == name)
    confident = next(row for row in run.attacks if row.attack == CONFIDENT)
    return {
        "defence": title,
        "clean": _percent(defence.clean),
        "restored": _percent(run.attacks[0].restored[name]),
        "restored, confident": _percent(confident.restored[name]),
        **{f"adaptive, {each.threat}": _percent(each.accuracy) for each in defence.adaptive},
    }


def defences(data: str, ours: str, title: str) -> list[Row]:
    """The CNN behind the PCnet and its baselines, and behind a purifier of ours."""
    run, other = study(data), study(ours)
    rows = [_defence(run, each.name, each.name) for each in run.defences]
    return [*rows[:2], _defence(other, other.purifier, title), *rows[2:]]


def bundled() -> list[Row]:
    runs = {name: Report.load(HERE / "mnist" / name).typed for name in ("cnn-mnist", "pcnet-mnist", "mixture-mnist")}
    return [
        {
            "model": name,
            "clean": _percent(run.headline.clean),
            "audit": with_interval(robust),
            "gradient is masked": "yes" if run.warnings else "no",
        }
        for name, run in runs.items()
        if (robust := run.headline.robust)
    ]


def solver() -> list[Row]:
    return [
        {
            "task": row["task"],
            "batch": row["batch"],
            "ours, ms an image": f"{row['ours, ms']:.2f}",
            "Euler, ms an image": f"{row['Euler, ms']:.1f}",
            "times faster": f"{row['ratio']:.0f}",
            "largest pixel difference": f"{row['difference']:.3f}",
        }
        for row in read("pcnet/solver")["rows"]
    ]


TABLES: dict[str, Callable[[], list[Row]]] = {
    "pcnet_headlines": headlines,
    "pcnet_errors": errors,
    "pcnet_solver": solver,
    "purifier_mnist": partial(defences, "mnist", "mixture", "mixture"),
    "purifier_cifar10": partial(defences, "cifar10", "sparse-coder", "sparse coder"),
    "purifier_bundled": bundled,
}
