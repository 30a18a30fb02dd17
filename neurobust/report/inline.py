"""Images in a notebook's output."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from neurobust.data.images import as_float
from neurobust.errors import InputError
from neurobust.report.charts import as_png
from neurobust.report.page import TEMPLATES


class ImageRows:
    """Batches of images, which a notebook shows one under another.

    Args:
        rows: NCHW images by title: floats in [0, 1], or uint8.
        classifier: Its class for each image stands under that image.
        class_names: One for each of its logits.
    """

    def __init__(
        self,
        rows: Mapping[str, Tensor],
        classifier: Callable[[Tensor], Tensor] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self.rows: dict[str, list[tuple[str, str]]] = {}
        for title, images in rows.items():
            if images.ndim != 4:
                raise InputError(
                    f"{title} must have shape (count, channels, height, width), not {tuple(images.shape)}."
                )
            images, captions = as_float(images.detach()), [""] * len(images)
            if classifier is not None:
                with torch.no_grad():
                    classes = classifier(images).argmax(1).tolist()
                captions = [str(each if class_names is None else class_names[each]) for each in classes]
            self.rows[title] = list(zip(map(as_png, images.clamp(0, 1).cpu()), captions, strict=True))

    def _repr_html_(self) -> str:
        return TEMPLATES.get_template("rows.html").render(rows=self.rows).encode(errors="replace").decode()
