"""What `report.json` holds. Accuracies are fractions."""

from collections.abc import Iterable
from importlib.metadata import version
from statistics import fmean
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, FiniteFloat, computed_field, model_validator

Fraction = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel, extra="allow", populate_by_name=True, validate_assignment=True):
    """Data that is checked when it is made, changed or read. Fields that a user added to a file are kept."""


class Estimate(Record):
    """An accuracy with its 95% interval."""

    value: Fraction
    low: Fraction
    high: Fraction

    def __str__(self) -> str:
        return f"{self.value:.1%} ({100 * self.low:.1f} to {100 * self.high:.1f})"


class Data(Record):
    name: str
    split: str
    images: int


class FileRecord(Record):
    """The whole of a file. The default that a subclass gives `format_version` is the newest that it reads."""

    format_version: int
    neurobust_version: str = version("neurobust")
    data: Data

    @staticmethod
    def upgrade(stored: dict[str, Any]) -> None:
        """Brings the contents of a file from any earlier release to the present form, in place."""


class TrainingCost(Record):
    images: int | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    sources: dict[str, "TrainingCost | None"] = {}


class Model(Record):
    settings: dict[str, Any]
    checkpoint: str | None
    training_seed: int | None
    training_cost: TrainingCost | None
    weights: str  # a digest of the weights and settings
    behaviour: str | None  # a digest of some logits
    weights_in_use: str | None
    random: bool
    averaged_draws: int


class Budget(Record):
    norm: str
    eps: float
    text: str


class Accuracies(Record):
    clean: Estimate
    robust: Estimate | None


class Cost(Record):
    """Passes of one image through the model, and their time."""

    forward: int
    backward: int
    seconds: float


class AttackResult(Cost):
    name: str
    access: str
    settings: dict[str, Any]
    images: int
    accuracy: Estimate
    logged_accuracy: Fraction | None  # what another library claimed for its own attack


class Point(Record):
    at: FiniteFloat
    accuracy: Estimate


class Corruption(Record):
    kind: str
    severity: int
    images: int
    accuracy: Estimate


class ClassResult(Record):
    name: str
    images: int
    clean: Fraction
    robust: Fraction | None


class Example(Record):
    """One image before and after attack, as base64 PNGs, with the names of its classes."""

    index: int
    clean: str
    attacked: str
    difference: str
    label: str
    clean_class: str
    attacked_class: str


class Finding(Record):
    """A reason to doubt a figure. `str` gives it as one paragraph, which can be pasted into a review.

    Attributes:
        kind: A short name that findings with one cause share.
        seen: What was seen, in one or two sentences.
        module: The dotted name and the class of the submodule in which it was seen.
        source: The place in the model's source, as `file.py:LINE`.
        code: That line.
        bypassed: A sentence on what got past it, and by how much.
        advice: What to do next.
    """

    kind: str = ""
    seen: str
    module: str | None = None
    source: str | None = None
    code: str | None = None
    bypassed: str | None = None
    advice: str = ""

    def __str__(self) -> str:
        places = (self.module and f"in {self.module}", self.source and f"at {self.source}")
        place = ", ".join(filter(None, [*places, self.code and f"in the line `{self.code.strip()}`"]))
        sentences = (self.seen, place and f"This happens {place}.", self.bypassed, self.advice)
        return " ".join(" ".join(filter(None, sentences)).split())


class Evaluation(FileRecord):
    """One model under one threat."""

    format_version: int = 2
    name: str
    group: str  # the same for runs that differ only in their seeds
    model: Model
    class_names: list[str]
    threat: Budget
    suite: str
    effort: float
    seed: int
    draws: int
    unlabelled: int
    findings: list[Finding]
    notes: list[str]  # plain statements on how the model was run
    accuracy: dict[str, Accuracies]  # by decision rule
    attacks: list[AttackResult]
    probe: dict[str, float]
    cost: Cost
    curves: dict[str, list[Point]]  # by what is swept
    corruptions: list[Corruption] = []
    per_class: list[ClassResult]
    gallery: list[Example]

    @staticmethod
    def upgrade(stored: dict[str, Any]) -> None:
        stored["model"] = {"training_cost": None, "weights_in_use": None, "behaviour": None} | stored["model"]
        stored["curves"].setdefault("noise", [])
        warnings = stored.pop("warnings")  # made anew from the findings
        if stored["format_version"] == 1:
            stored.update(findings=[{"seen": warning} for warning in warnings], notes=[])

    @model_validator(mode="after")
    def _needs_an_attack(self) -> Self:
        """With no attack there is no robust accuracy. A named suite may run none, if every image is already wrong."""
        if self.suite == "custom" and not self.attacks and not self.curves["steps"]:
            for figures in self.accuracy.values():
                figures.robust = None
            for row in self.per_class:
                row.robust = None
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        return [str(finding) for finding in self.findings]

    @property
    def headline(self) -> Accuracies:
        """For a random model, the expected accuracy of one draw."""
        return self.accuracy["expected"]

    @property
    def logged_accuracy(self) -> float | None:
        """The lowest figure that another library claimed for its own attack."""
        return min((row.logged_accuracy for row in self.attacks if row.logged_accuracy is not None), default=None)


def corruption_mean(rows: Iterable[Corruption], kind: str | None = None) -> float:
    """Over one kind or all. Each kind and severity counts the same."""
    return fmean(row.accuracy.value for row in rows if kind in (None, row.kind))
