"""What `report.json` holds. Accuracies are fractions."""

import math
from collections.abc import Iterable
from importlib.metadata import version
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, computed_field, model_validator

Fraction = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[float, Field(ge=0, le=1e30)]
Stopped = Literal["interrupted", "time limit"]
_Z = 1.959964


class Record(BaseModel, extra="allow", populate_by_name=True, validate_assignment=True):
    """Data that is checked when it is made, changed or read. Fields that a user added to a file are kept."""


class Estimate(Record):
    """An accuracy with its 95% interval."""

    value: Fraction
    low: Fraction
    high: Fraction

    @classmethod
    def of(cls, mean: float, images: int) -> Self:
        """With Wilson's interval, which errs wide where an image can count as a fraction."""
        centre = (mean + _Z**2 / (2 * images)) / (1 + _Z**2 / images)
        half = _Z * math.sqrt(mean * (1 - mean) / images + _Z**2 / (4 * images**2)) / (1 + _Z**2 / images)
        return cls(value=mean, low=min(max(centre - half, 0), mean), high=max(min(centre + half, 1), mean))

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
    eps: Size
    text: str
    targeted: bool = False
    quantize: bool = False  # whether adversarial images are rounded to 8 bits

    def __str__(self) -> str:
        return self.text + ", targeted" * self.targeted + ", 8-bit images" * self.quantize

    @property
    def in_levels(self) -> bool:
        """Whether sizes are given in 255ths, as the budget is."""
        return self.text.endswith("/255")

    def size_text(self, size: float) -> str:
        """The size of a change, written as the budget is."""
        if size == math.inf:
            return "none found"
        return f"{round(255 * size, 2):g}/255" if self.in_levels and size else f"{size:.4g}"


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

    index: int  # in its source
    source: str | None = None
    size: Size | None = None  # of the change, in the threat's norm
    scale: Size | None = None  # how many times `difference` magnifies it
    clean: str
    attacked: str
    difference: str
    label: str
    clean_class: str
    attacked_class: str


class PerImage(Record):
    """Columns with one value for each image. `Report.per_image` describes them. What is not finite is None."""

    index: list[int]
    source: list[str | None]
    label: list[int]
    clean_prediction: list[int]
    adversarial_prediction: list[int]
    correct: list[Fraction]
    margin: list[float | None]
    distance: list[Size | None]
    attack: list[str | None]
    target: list[int] | None = None
    reached: list[Fraction] | None = None


class LeastChange(Record):
    """Of a search for each image's least change. The `distance` column then holds those."""

    median: Size | None  # over all images, and None if it found none for half of them


class Environment(Record):
    """What it takes to repeat a run."""

    command: list[str] | None
    device: str
    dtype: str
    batch_size: int
    processes: int
    versions: dict[str, str]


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

    format_version: int = 3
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
    staged: bool  # whether each attack went on from those before it, so that its row is the worst case so far
    stopped: Stopped | None = None  # why the run ended before its attacks had
    target_success: Estimate | None = None
    least_change: LeastChange | None = None
    # Formats 1 and 2 lack these.
    environment: Environment | None = None
    images_digest: str | None = None  # of the pixels and labels, in their order
    per_image: PerImage | None = None

    @staticmethod
    def upgrade(stored: dict[str, Any]) -> None:
        stored["model"] = {"training_cost": None, "weights_in_use": None, "behaviour": None} | stored["model"]
        stored["curves"].setdefault("noise", [])
        warnings = stored.pop("warnings")  # made anew from the findings
        if stored["format_version"] == 1:
            stored.update(findings=[{"seen": warning} for warning in warnings], notes=[])
        if stored["format_version"] < 3:
            stored["staged"] = stored["suite"] in ("audit", "quick")

    @model_validator(mode="after")
    def _has_a_value_for_each_image(self) -> Self:
        if self.data.images < 1:
            raise ValueError("there are no images")
        for name in PerImage.model_fields if self.per_image else ():
            if (column := getattr(self.per_image, name)) is not None and len(column) != self.data.images:
                raise ValueError(f"per_image.{name} has {len(column)} values for {self.data.images} images")
        return self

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
    def attacked(self) -> bool:
        """Whether the robust figure says more than the clean one. A run can be stopped before it does."""
        robust, clean = self.headline.robust, self.headline.clean
        return robust is not None and not (self.stopped and not self.attacks and robust.value >= clean.value)

    @property
    def checked(self) -> bool:
        """Whether the checks for gradient masking ran."""
        return bool(self.attacks) and self.threat.eps > 0

    @property
    def scaled_effort(self) -> float:
        """`effort`, or 1 where the attacks have fixed settings and so ignore it."""
        return self.effort if self.suite in ("audit", "quick", "pgd", "minimal") else 1

    @property
    def median_least_change(self) -> float | None:
        """Infinite if none was found for half of the images, and None if none was sought."""
        if self.least_change is None:
            return None
        return math.inf if self.least_change.median is None else self.least_change.median

    @property
    def logged_accuracy(self) -> float | None:
        """The lowest figure that another library claimed for its own attack."""
        return min((row.logged_accuracy for row in self.attacks if row.logged_accuracy is not None), default=None)


def corruption_mean(rows: Iterable[Corruption], kind: str | None = None) -> float:
    """Over one kind or all. Each kind and severity counts the same."""
    return fmean(row.accuracy.value for row in rows if kind in (None, row.kind))
