"""Pages and images in a notebook's output."""

from collections.abc import Callable, Mapping, Sequence
from html import escape

import torch
from torch import Tensor

from neurobust.data.images import as_float
from neurobust.errors import InputError
from neurobust.report import page
from neurobust.report.gallery import as_png


def framed(text: str) -> str:
    """A whole page in a frame, so that its style and the notebook's stay apart, and no `$` is read as maths."""
    text = text.replace("<head>", '<head><base href="about:srcdoc">', 1)  # or its links would lead to the notebook
    style = "width: 100%; height: 40rem; border: 0; resize: vertical"
    return f'<iframe sandbox title="report" style="{style}" srcdoc="{escape(text)}"></iframe>'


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
        return page.fill("neurobust.report", "rows.html", rows=self.rows)
