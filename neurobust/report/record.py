"""The result of one evaluation."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from neurobust.report import page, tables
from neurobust.report.grouping import grouped
from neurobust.report.inline import framed
from neurobust.report.reading import read_record
from neurobust.storage.files import replacing

FORMAT_VERSION = 1


@dataclass(repr=False, eq=False)
class Report:
    """An evaluation's figures, as fractions.

    Attributes:
        record: Everything in `report.json`. Pages and tables are made from it alone.
        adversarial: Each image's worst case, on the CPU: the images behind `robust_accuracy`.
        labels: Their true classes.
    """

    record: dict[str, Any]
    adversarial: Tensor | None = None
    labels: Tensor | None = None

    @property
    def clean_accuracy(self) -> float:
        """For a random model, the expected accuracy of one draw."""
        return self.record["accuracy"]["expected"]["clean"]["value"]

    @property
    def robust_accuracy(self) -> float:
        """The same on each image's worst case over all attacks. It is an upper bound."""
        return self.record["accuracy"]["expected"]["robust"]["value"]

    @property
    def gradient_agreement(self) -> float:
        """The median cosine between two estimates of the gradient at one image. Near 0, the gradient is noise."""
        return self.record["probe"]["agreement"]

    @property
    def warnings(self) -> list[str]:
        """Signs of gradient masking. Empty when nothing is suspect."""
        return self.record["warnings"]

    @property
    def corruptions(self) -> list[dict[str, Any]]:
        """Rows from `neurobust.evaluation.corruption_accuracy`."""
        return self.record["corruptions"]

    @corruptions.setter
    def corruptions(self, rows: list[dict[str, Any]]) -> None:
        self.record["corruptions"] = rows

    def __repr__(self) -> str:
        return tables.summary(self.record)

    def _repr_html_(self) -> str:
        return framed(page.render([self.record]))

    def save(self, folder: str | Path) -> Path:
        """Writes `report.json`, `report.html` and `adversarial.npz` there, in place of any earlier ones.

        Returns:
            The path of the page.
        """
        folder = Path(folder).expanduser()
        texts = {"report.json": json.dumps(self.record, indent=1), "report.html": page.render([self.record])}
        for name, text in texts.items():
            with replacing(folder / name) as file:
                file.write(text.encode())
        if self.adversarial is not None and self.labels is not None:
            with replacing(folder / "adversarial.npz") as file:
                names = np.array(self.record["class_names"])
                np.savez(file, test_x=self.adversarial.numpy(), test_y=self.labels.numpy(), class_names=names)
        return folder / "report.html"

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        """Reads a `report.json`, or the one in a folder. The images stay in `adversarial.npz`."""

        def use(record: dict[str, Any]) -> None:
            """Makes all that is ever made of a record, with itself as a second seed."""
            runs = 2 * grouped([record])[0]
            rows, details = tables.comparison([runs]), tables.details([runs], [""])
            noise = tables.mean_noise(runs)
            page.render([record], rows, details=details, noise={"": noise} if noise else None)
            tables.summary(record)

        return cls(read_record(path, "neurobust report", FORMAT_VERSION, use))
