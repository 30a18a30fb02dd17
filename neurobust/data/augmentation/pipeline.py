"""The views that training uses: a configurable random one, and X-PhiNet's plain one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from . import augmix, colour, geometry


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a batch, drawn separately for each image and made in the order below. The defaults make none.

    Args:
        min_crop_area: Crop to a random fraction of the area between this and 1, with an aspect ratio between 3/4 and
            4/3, and enlarge to the original size. 1 turns cropping off.
        shift: Move by up to this many pixels along each axis, filling with zeros.
        flip: Swap left and right in half of the images.
        jitter_probability: Chance of changing brightness, contrast and saturation by up to 0.4 and hue by up to 0.1,
            in a random order.
        greyscale_probability: Chance of removing the colour from an RGB image.
        augmix: Apply AugMix with torchvision's default settings.
        noise: Add Gaussian noise, with a standard deviation drawn evenly between 0 and this.
    """

    min_crop_area: float = 1.0
    shift: int = 0
    flip: bool = False
    jitter_probability: float = 0.0
    greyscale_probability: float = 0.0
    augmix: bool = False
    noise: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.min_crop_area <= 1:
            raise ValueError(f"min_crop_area must be above 0 and at most 1, not {self.min_crop_area}.")
        if not isinstance(self.shift, int) or self.shift < 0:
            raise ValueError(f"shift must be a whole number of pixels, 0 or more, not {self.shift}.")
        for name in ("jitter_probability", "greyscale_probability", "noise"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {getattr(self, name)}.")

    def __call__(self, images: Tensor) -> Tensor:
        """Augment float NCHW images in [0, 1], drawing from torch's global generators.

        The arithmetic is float32 and uses no operation that autocast lowers. The input is never modified.
        """
        _check(images)
        if self == Augmentation():
            return images
        count, _, height, width = images.shape
        view, device = images.float(), images.device

        def coins(probability: float) -> Tensor:
            return torch.rand(count, dtype=torch.float32, device=device) < probability

        if self.min_crop_area < 1:
            view = geometry.resized_crop(view, geometry.draw_crops(count, height, width, self.min_crop_area, device))
        if self.shift:
            view = geometry.translate(view, geometry.draw_offsets(count, self.shift, device))
        if self.flip:
            view = geometry.mirror(view, coins(0.5))
        # Fresh memory costs a CPU as much as the arithmetic does, so the colour steps share one copy.
        if view is images:
            view = view.clone()
        if self.jitter_probability:
            colour.jitter_(view, colour.draw_jitter(count, self.jitter_probability))
        if self.greyscale_probability:
            colour.greyscale_(view, coins(self.greyscale_probability))
        if self.augmix:
            view = augmix.mix(view, augmix.draw_mixture(count))
        if self.noise:
            deviations = self.noise * torch.rand(count, 1, 1, 1, dtype=torch.float32, device=device)
            view.addcmul_(torch.randn_like(view), deviations)
        return view.clamp_(0, 1).to(images.dtype)


def plain_view(images: Tensor) -> Tensor:
    """X-PhiNet's plain view: enlarge bicubically to 8/7 of each side, rounded down, and crop the centre back out."""
    _check(images)
    height, width = images.shape[2:]
    extra_rows, extra_columns = height // 7, width // 7
    # antialias selects Pillow's cubic kernel (a = -0.5) in place of torch's (a = -0.75), even when enlarging.
    large = F.interpolate(images.float(), (height + extra_rows, width + extra_columns), mode="bicubic", antialias=True)
    top, left = round(extra_rows / 2), round(extra_columns / 2)
    return large[..., top : top + height, left : left + width].clamp(0, 1).to(images.dtype)


def _check(images: Tensor) -> None:
    if images.ndim != 4 or not images.is_floating_point():
        raise ValueError(f"Expected a float NCHW batch of images, not {images.dtype} of shape {tuple(images.shape)}.")
