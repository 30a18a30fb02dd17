"""The result of one evaluation."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from neurobust.data.store import ImageStore
from neurobust.errors import InputError
from neurobust.report import curves, sections, tables, verdict
from neurobust.report.page import Contents, RecordPage, Section
from neurobust.report.record import Corruption, Evaluation, Finding, PerImage

_VALUES_AT_ONCE = 2**22


@dataclass(repr=False, eq=False)
class Report(RecordPage[Evaluation]):
    """The result of an evaluation. Its accuracies are fractions.

    Attributes:
        adversarial: Each image's worst case, on the CPU or on disk: the images behind `robust_accuracy`. `load` leaves
            it None.
        labels: The true classes of those images.
        record: The contents of `report.json`, as plain data.
        typed: The same with typed fields. `typed.stopped` is None, "interrupted" or "time limit".
    """

    schema = Evaluation
    adversarial: Tensor | ImageStore | None = None
    labels: Tensor | None = None

    @property
    def per_image(self) -> dict[str, list[Any]] | None:
        """A result for each image, as columns for `pandas.DataFrame`. None for a report of release 0.4.0 or earlier.

        - `index`, `source`: the image's place in its source, and its file name if it has one.
        - `label`, `clean_prediction`, `adversarial_prediction`: classes. A random model's is its commonest answer.
        - `correct`: the share of right draws on the worst case. Its mean is `robust_accuracy`.
        - `margin`: there, the best wrong logit less the true one, or in a targeted run the target's lead.
        - `distance`: the size of the change. For `minimal` that is the least change, or infinite if none was found,
          and every column but `correct` and `reached` is of that image, also where it lies beyond the budget.
        - `attack`: the one that gave the worst case, or None if that is the clean image.
        - `target`: in a targeted run, the class aimed at.
        - `reached`: there, the share of draws that give that class. Its mean is `target_success`.
        """
        if (rows := self.typed.per_image) is None:
            return None
        columns = {name: list(column) for name in PerImage.model_fields if (column := getattr(rows, name))}
        return columns | {"distance": curves.least_changes(self.typed) or columns["distance"]}

    @property
    def target_success(self) -> float | None:
        """In a targeted run, the share of answers that are the target. `typed.target_success` has its interval."""
        return success.value if (success := self.typed.target_success) else None

    @property
    def median_least_change(self) -> float | None:
        """For `minimal`, the median of the images' least changes. It is infinite if none was found for half of them."""
        return self.typed.median_least_change

    @property
    def accuracy_by_budget(self) -> list[tuple[float, float]] | None:
        """For `minimal`, 0 and each budget at which an image breaks, with the accuracy from there to the next.

        In a targeted run, that is the share of images that have not reached their target.
        """
        return curves.accuracy_by_budget(least) if (least := curves.least_changes(self.typed)) else None

    @property
    def clean_accuracy(self) -> float:
        """The accuracy on unchanged images. For a random model, it is the expected accuracy of one draw."""
        return self.typed.headline.clean.value

    @property
    def robust_accuracy(self) -> float | None:
        """The accuracy on each image's worst case over all attacks. It is an upper bound, and None with no attack."""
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
        return verdict.summary(self.typed)

    def _files(self) -> Iterator[tuple[str, Contents]]:
        yield from super()._files()
        if columns := self.per_image:
            rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            yield "images.csv", tables.as_csv(rows).encode()
        if (images := self.adversarial) is not None and (labels := self.labels) is not None:
            yield "adversarial.npz", lambda file: _write_npz(file, images, labels, self.typed.class_names)

    def save(self, folder: str | Path) -> Path:
        """Writes `report.json`, `report.html`, `images.csv`, `adversarial.npz` and any charts, replacing earlier ones.

        A report that holds no images, or no results for each, removes those of any other run.

        Returns:
            The path of the page.
        """
        folder = Path(folder).expanduser()
        lacking = self.adversarial is None or self.labels is None
        foreign = ["adversarial.npz"] * lacking + ["images.csv"] * (self.typed.per_image is None)
        foreign = [name for name in foreign if (folder / name).exists() and not self._is_saved_in(folder)]
        page = super().save(folder)
        for name in foreign:
            (folder / name).unlink()
        return page

    def _is_saved_in(self, folder: Path) -> bool:
        """Whether the report there is of this very run, whatever names or corruptions either has been given since."""
        run = {"group", "seed", "accuracy", "cost"}
        try:
            return self.load(folder).typed.model_dump(include=run) == self.typed.model_dump(include=run)
        except InputError:
            return False


def _write_npz(file: BinaryIO, images: Tensor | ImageStore, labels: Tensor, class_names: list[str]) -> None:
    """As `numpy.savez` would, but reading the images a batch at a time."""
    shape = tuple(images.shape)
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("test_x.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for batch in torch.arange(shape[0]).split(max(_VALUES_AT_ONCE // int(np.prod(shape[1:])), 1)):
                member.write(np.asarray(images[batch].numpy(), "<f4").tobytes())
        for name, array in (("test_y", labels.numpy()), ("class_names", np.array(class_names))):
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array)
