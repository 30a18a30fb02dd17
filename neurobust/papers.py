"""The form in which a defence lists its paper's figures, and the commands behind each, for `reproduce`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from neurobust.report import Report
from neurobust.report.grouping import figures_of
from neurobust.report.page import RecordPage
from neurobust.report.record import Evaluation as Run


class Measured(NamedTuple):
    """A figure of ours, in the paper's unit, and the number of images that it was measured on."""

    value: float
    images: int


def accuracies(run: Run) -> dict[str, Measured]:
    """Those of a report, by their names in `neurobust report`'s details."""
    return {name: Measured(100 * share, run.data.images) for name, share in figures_of(run).items()}


class Model(NamedTuple):
    """The arguments of `fit`. With a `source`, that model's checkpoint follows them.

    `stage` is the option of `reproduce` that adds to the arguments.
    """

    name: str
    stage: str
    arguments: str
    source: "Model | None" = None


class Evaluation(NamedTuple):
    """The arguments of `validate`. With a `source`, that model's checkpoint follows them.

    The command leaves a `page`, from whose record `read` takes the figures.
    """

    name: str
    arguments: str
    source: Model | None = None
    page: type[RecordPage] = Report
    read: Callable[[Any], Mapping[str, Measured]] = accuracies


class Figure(NamedTuple):
    """One of the figures that an evaluation reads, by its name, and the paper's if it gives one."""

    model: Model
    evaluation: Evaluation
    name: str
    paper: str | None = None
    seeds: int = 1
    unit: str = "%"
