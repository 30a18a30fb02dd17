"""The result of one evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from neurobust.errors import InputError
from neurobust.report import sections
from neurobust.report.page import RecordPage, Section
from neurobust.report.record import Corruption, Evaluation, Finding
from neurobust.storage.files import replacing


@dataclass(repr=False, eq=False)
class Report(RecordPage[Evaluation]):
    """An evaluation's figures, as fractions.

    Attributes:
        adversarial: Each image's worst case, on the CPU: the images behind `robust_accuracy`. `load` leaves it None.
        labels: Their true classes.
        on_saved: Called once, after `save` has first written everything.
    """

    schema = Evaluation
    adversarial: Tensor | None = None
    labels: Tensor | None = None
    on_saved: Callable[[], object] | None = None

    @property
    def clean_accuracy(self) -> float:
        """For a random model, the expected accuracy of one draw."""
        return self.typed.headline.clean.value

    @property
    def robust_accuracy(self) -> float | None:
        """The same on each image's worst case over all attacks. It is an upper bound, and None with no attack."""
        return robust.value if (robust := self.typed.headline.robust) else None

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

    def save(self, folder: str | Path) -> Path:
        """Writes `report.json`, `report.html` and `adversarial.npz` there, in place of any earlier ones.

        A report that holds no images removes those of any other run.

        Returns:
            The path of the page.
        """
        images = Path(folder, "adversarial.npz").expanduser()
        if self.adversarial is not None and self.labels is not None:
            with replacing(images) as file:
                names = np.array(self.typed.class_names)
                np.savez(file, test_x=self.adversarial.numpy(), test_y=self.labels.numpy(), class_names=names)
                file.flush()  # so that a full disk stops it before any earlier file is replaced
                page = super().save(folder)
        else:
            foreign = images.exists() and not self._is_saved_in(images.parent)
            page = super().save(folder)
            if foreign:
                images.unlink()
        finish, self.on_saved = self.on_saved, None
        if finish:
            finish()
        return page

    def _is_saved_in(self, folder: Path) -> bool:
        """Whether the report there is of this very run, whatever names or corruptions either has been given since."""
        run = {"group", "seed", "accuracy", "cost"}
        try:
            return self.load(folder).typed.model_dump(include=run) == self.typed.model_dump(include=run)
        except InputError:
            return False
