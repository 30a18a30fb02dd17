"""What `study.json` holds."""

from typing import Annotated, Any

from pydantic import Field

from neurobust.report.record import Cost, Estimate, FileRecord, Record

RIGHT, WRONG, ALL = "classified", "misclassified", "all"
CARLINI, CONFIDENT = "C&W", "confident C&W"
BLUR = "Gaussian blur"

Curves = dict[str, Annotated[list[float], Field(min_length=1)]]  # the places, `at`, and each line's values there


class Share(Record):
    count: int
    of: int

    def __str__(self) -> str:
        return f"{self.count / self.of:.1%}" if self.of else "-"


class Outcomes(Record):
    """Attempts that fool the classifier, and examples that the purifier classifies and that each defence restores."""

    fooled: Share
    own: Share | None
    restored: dict[str, Share]


class ClassCounts(Outcomes):
    name: str


class Path(Record):
    right: dict[str, bool]
    count: int


class Counts(Outcomes):
    """One attack on one group of images. Its phases are `attacked`, `own` and `purified`."""

    attack: str
    group: str
    images: int
    attempts: int
    restored_of_all_errors: Share
    misclassified: dict[str, Share]
    categories: dict[str, dict[str, int]]
    paths: list[Path]
    per_class: list[ClassCounts] = Field(min_length=1)
    cosines: dict[str, dict[str, float | None]]
    cost: Cost


class Panel(Record):
    title: str
    image: str
    answer: Annotated[str, Field(alias="class")]
    p: float


class Story(Record):
    """One example, from the clean image to the end of purification."""

    index: int
    label: str
    mistaken: str
    restored: bool
    panels: list[Panel]
    baselines: list[Panel]
    attack: Curves
    release: Curves
    energy: Curves | None


class Adaptive(Record):
    threat: str
    accuracy: Estimate
    attacks: list[str]
    noisy_gradient: bool


class Defence(Record):
    name: str
    clean: Estimate
    adaptive: list[Adaptive]


class Model(Record):
    settings: dict[str, Any]
    checkpoint: str | None
    classifier_weights: str | None
    weights_in_use: str | None


class StudyRecord(FileRecord):
    format_version: int = 1
    purifier: str
    classifier: str
    model: Model
    settings: dict[str, Any]
    threat: str
    adaptive_images: int
    own_accuracy: Estimate | None
    defences: list[Defence]  # none, the purifier, then the baselines
    attacks: list[Counts]  # the paper's C&W first, and the confident one last
    examples: list[Story]

    @staticmethod
    def upgrade(stored: dict[str, Any]) -> None:
        stored["model"] = {"classifier_weights": None, "weights_in_use": None} | stored["model"]
