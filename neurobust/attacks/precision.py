"""Searches may round more coarsely than scoring does: to TF32 on a GPU, and to bfloat16 where that does no harm."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.attacks import losses
from neurobust.inspection.target import Target
from neurobust.runtime.devices import exact_float32, has_bfloat16
from neurobust.runtime.seeds import seeded

_SAMPLE = 16
_LEAST_PRODUCTS = 3e7  # multiplications for an image, below which the casts cost what they save


def rounding_error(target: Target, images: Tensor) -> Tensor:
    """A bound on how far a margin in the search lies from the same margin in float32."""
    if not (target.bfloat16 or images.is_cuda):
        return images.new_zeros(())
    with seeded(0, images.device):
        rough = target.logits(images[:_SAMPLE])
    with seeded(0, images.device), exact_float32():
        exact = replace(target, bfloat16=False).logits(images[:_SAMPLE])
    return 4 * (rough - exact).nan_to_num(0, 0, 0).std(-1).square().mean().sqrt()


def survives_bfloat16(target: Target, images: Tensor, labels: Tensor) -> bool:
    """Whether bfloat16 is the quicker here, and leaves the gradient and the logits nearly as they are."""
    if not has_bfloat16(images.device) or target.trace.products < _LEAST_PRODUCTS or target.trace.backward_passes:
        return False
    try:
        (logits, gradient), (rough_logits, rough) = (
            seeded_gradient(replace(target, bfloat16=each), images, labels) for each in (False, True)
        )
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model may refuse that type in any way, as NumPy does
        return False
    cosines = F.cosine_similarity(gradient.flatten(1), rough.flatten(1), eps=1e-30)
    return bool((cosines.mean() > 0.95) & ((rough_logits - logits).std() < 0.02 * logits.std()))


def seeded_gradient(target: Target, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the gradient, on draws that are the same at each call."""
    with seeded(0, images.device):
        return target.gradient(images, losses.untargeted(labels))
