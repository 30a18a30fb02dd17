"""The result of one evaluation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from neurobust.report import sections
from neurobust.report.page import RecordPage, Section
from neurobust.report.record import Corruption, Evaluation, Finding
from neurobust.storage.files import replacing


@dataclass(repr=False, eq=False)
class Report(RecordPage[Evaluation]):
    """An evaluation's figures, as fractions. `save` writes `report.json`, `report.html` and `adversarial.npz`.

    Attributes:
        adversarial: Each image's worst case, on the CPU: the images behind `robust_accuracy`. `load` leaves it None.
        labels: Their true classes.
    """

    schema = Evaluation
    adversarial: Tensor | None = None
    labels: Tensor | None = None

    @property
    def clean_accuracy(self) -> float:
        """For a random model, the expected accuracy of one draw."""
        return self.typed.headline.clean.value

    @property
    def robust_accuracy(self) -> float:
        """The same on each image's worst case over all attacks. It is an upper bound."""
        return self.typed.headline.robust.value

    @property
    def gradient_agreement(self) -> float:
        """The median cosine between two estimates of the gradient at one image. Near 0, the gradient is noise."""
        return self.typed.probe["agreement"]

    @property
    def findings(self) -> list[Finding]:
        """Reasons to doubt the figures, such as what hides the gradient. Empty when nothing is suspect."""
        return self.typed.findings

    @property
    def warnings(self) -> list[str]:
        """Each finding as a paragraph."""
        return self.typed.warnings

    @property
    def notes(self) -> list[str]:
        """Plain statements on how the model was run."""
        return self.typed.notes

    @property
    def corruptions(self) -> list[dict[str, Any]]:
        """Rows from `neurobust.evaluation.corruption_accuracy`."""
        return self.record["corruptions"]

    @corruptions.setter
    def corruptions(self, rows: list[dict[str, Any]]) -> None:
        self.typed.corruptions = [Corruption(**row) for row in rows]

    def sections(self) -> list[Section]:
        return sections.of(self.typed)

    def __repr__(self) -> str:
        return sections.summary(self.typed)

    def _save_data(self, folder: Path) -> None:
        super()._save_data(folder)
        if self.adversarial is not None and self.labels is not None:
            with replacing(folder / "adversarial.npz") as file:
                names = np.array(self.typed.class_names)
                np.savez(file, test_x=self.adversarial.numpy(), test_y=self.labels.numpy(), class_names=names)
