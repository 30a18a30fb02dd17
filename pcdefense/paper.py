"""The PCnet paper's tables as data: the commands behind each figure, and the figure that it prints."""

from collections.abc import Iterator
from typing import NamedTuple

from neurobust.papers import Evaluation, Figure, Model
from pcdefense.study import StudyReport
from pcdefense.study.figures import OTHERS, PHASES, figures_of
from pcdefense.study.record import ALL, CARLINI, CONFIDENT, RIGHT, WRONG


class _Experiment(NamedTuple):
    """The PCnet for one data set, and its study before each classifier."""

    pcnet: Model
    fcnet: Evaluation
    cnn: Evaluation

    def pair(self, name: str, fcnet: str | None = None, cnn: str | None = None) -> list[Figure]:
        return [Figure(self.pcnet, self.fcnet, name, fcnet), Figure(self.pcnet, self.cnn, name, cnn)]


def _experiment(title: str, data: str, study: str) -> _Experiment:
    """The PCnet learns without the classifier's help, so one fit serves both classifiers."""
    fcnet = Model("FCnet", "classifier", f"-c baseline/fc-{data}")
    cnn = Model("CNN", "classifier", f"-c baseline/cnn-{data}")
    return _Experiment(
        Model(f"PCnet, {title}", "purifier", f"-c pc/{data} --model.classifier", cnn),
        Evaluation("FCnet", f"-c {study} --model.classifier", fcnet, StudyReport, figures_of),
        Evaluation("CNN", f"-c {study}", None, StudyReport, figures_of),
    )


_MNIST = _experiment("MNIST", "mnist", "eval/pcnet-study")
_CIFAR10 = _experiment("CIFAR-10", "cifar10", "eval/pcnet-study-cifar10")
_UNREPORTED = (
    "accuracy after purifying",
    f"{CONFIDENT}, {ALL}: restored",
    "adaptive accuracy, Linf",
    "adaptive accuracy, L2",
)


def _table_2(experiment: _Experiment, pcnet: str, fcnet: str, cnn: str) -> list[Figure]:
    own = Figure(experiment.pcnet, experiment.cnn, "purifier's own accuracy", pcnet)
    return [own, *experiment.pair("classifier's accuracy", fcnet, cnn)]


def _table_3() -> Iterator[Figure]:
    """The paper does not say which classifier and data it timed."""
    for attack, paper in (("FGSM", "3.12"), ("BIM", "28.0"), ("PGD", "90.5"), (CARLINI, "452")):
        yield Figure(_MNIST.pcnet, _MNIST.cnn, f"{attack}, time", paper, unit="ms")


def _table_4(experiment: _Experiment, *rows: str) -> Iterator[Figure]:
    """Each row is as in the paper: the FCnet's three phases, then the CNN's."""
    titles = [f"{attack}, {group}" for group in (RIGHT, WRONG) for attack in (CARLINI, OTHERS)]
    for title, cells in zip(titles, map(str.split, rows), strict=True):
        for phase, fcnet, cnn in zip(PHASES.values(), cells[:3], cells[3:], strict=True):
            yield from experiment.pair(f"{title}: {phase}", fcnet, cnn)


def _restored(experiment: _Experiment, group: str, own: tuple[str, str], restored: tuple[str, str]) -> list[Figure]:
    """Figures 6 to 8. The paper does not say whether it counts errors that were there before the attack."""
    return [
        *experiment.pair(f"{CARLINI}, {group}: purifier is right", *own),
        *experiment.pair(f"{CARLINI}, {group}: restored", *restored),
        *experiment.pair(f"{CARLINI}, {group}: restored, of all errors", *restored),
    ]


def _unreported(experiment: _Experiment) -> list[Figure]:
    """What the defence costs on clean images, and what stronger attacks leave of it."""
    return [figure for name in _UNREPORTED for figure in experiment.pair(name)]


def _ours(experiment: _Experiment, name: str, preset: str, group: str) -> list[Figure]:
    """A purifier that the paper does not have, before its CNN."""
    model = experiment.pcnet._replace(name=name, arguments=f"-c {preset} --model.classifier")
    names = ("classifier's accuracy", f"{CARLINI}, {group}: restored", *_UNREPORTED)
    return [Figure(model, experiment.cnn, each) for each in names]


_TABLE_2_MNIST = _table_2(_MNIST, "74.22", "92.82", "96.50")
_TABLE_2_CIFAR10 = _table_2(_CIFAR10, "22.59", "52.04", "72.52")
_TABLE_4_MNIST = list(
    _table_4(
        _MNIST,
        "79.91 23.79 15.42 73.95 23.86 11.60",
        "29.88 11.77 12.25 22.41 11.30 16.46",
        "93.01 84.98 53.30 87.66 84.16 37.76",
        "52.54 80.96 44.41 37.12 81.74 37.24",
    )
)
_TABLE_4_CIFAR10 = list(
    _table_4(
        _CIFAR10,
        "73.03 15.56 37.99 99.96 15.34 17.48",
        "80.07 16.13 61.67 76.13 11.33 53.23",
        "85.33 95.00 36.00 100.00 95.00 8.00",
        "82.10 98.50 69.93 78.07 99.07 59.80",
    )
)
_FIGURE_6 = _restored(_MNIST, RIGHT, own=("70", "68"), restored=("81", "84"))
_FIGURE_7 = _restored(_CIFAR10, RIGHT, own=("79", "85"), restored=("48", "83"))
_FIGURE_8 = _restored(_MNIST, WRONG, own=("9", "4"), restored=("44", "57"))

TABLES: dict[str, list[Figure]] = {
    "pcnet/mnist": [*_TABLE_2_MNIST, *_FIGURE_6, *_FIGURE_8, *_TABLE_4_MNIST, *_unreported(_MNIST)],
    "pcnet/cifar10": [*_TABLE_2_CIFAR10, *_FIGURE_7, *_TABLE_4_CIFAR10, *_unreported(_CIFAR10)],
    "pcnet/table-2": [*_TABLE_2_MNIST, *_TABLE_2_CIFAR10],
    "pcnet/table-3": list(_table_3()),
    "pcnet/table-4": [*_TABLE_4_MNIST, *_TABLE_4_CIFAR10],
    "pcnet/figure-6": _FIGURE_6,
    "pcnet/figure-7": _FIGURE_7,
    "pcnet/figure-8": _FIGURE_8,
    "pcnet/mixture": _ours(_MNIST, "Mixture, MNIST", "pc/mnist-best", RIGHT),
    "pcnet/sparse-coder": _ours(_CIFAR10, "Sparse coder, CIFAR-10", "pc/cifar10-best", ALL),
}
