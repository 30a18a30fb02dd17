"""Joins a tensor that has lost its history, as in NumPy, to the earlier tensor that it most resembles."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_SURE, _LIKELY = 0.8, 0.15  # shares of the variance that a fit explains
_MOST_CHANNELS = 256
_FITTED_PIXELS = 16_384

# Of images in [0, 1] before and after a step outside torch: a differentiable copy of that step, if it knows the step.
Twin = Callable[[Tensor, Tensor], Tensor | None]


def bridge(tensor: Tensor, anchors: Sequence[Tensor], window: int = 1, twin: Twin | None = None) -> Tensor | None:
    """The best linear prediction of `tensor` from an anchor or one image of it, or None if all are poor.

    Anchors are tried in order. They may differ from it in scale, in the order of axes, in channels and in size.
    With a `window` above 1, each pixel of a map is predicted from a square of that side. A `twin` is tried first.
    """
    if tensor.numel() < 8 or tensor.is_complex():
        return None
    values, best, most = tensor.detach().float(), None, _LIKELY
    for share, source, _ in (fit for anchor in anchors if twin for fit in _aligned(values, anchor)):
        if twin and share > _LIKELY and (prediction := _through(twin, source, values)) is not None:
            return prediction
    filtered = partial(_filtered, window=window)
    for fits in (_rescaled, filtered) if window == 1 else (filtered, _rescaled):
        for share, prediction in (fit for anchor in anchors for fit in fits(values, anchor)):
            if share > _SURE:
                return prediction
            if share > most:
                best, most = prediction, share
    return best


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(-1, keepdim=True)


def _aligned(values: Tensor, anchor: Tensor) -> Iterator[tuple[float, Tensor, Tensor]]:
    """Each way to lay the anchor, or one image of it, over the values: the share explained, that, and their ratio."""
    layouts = [anchor, anchor.movedim(-3, -1), anchor.movedim(-1, -3)] if anchor.ndim >= 3 else [anchor]
    wanted = _centred(values.flatten().to(anchor.device))
    for layout in layouts:
        if values.numel() in (layout.numel(), layout.shape[1:].numel()):
            rows = layout.reshape(-1, values.numel())
            centred = _centred(rows.detach())
            products, squares = centred @ wanted, centred.square().sum(1).clamp_min(1e-30)
            share, row = (products.square() / squares / wanted.square().sum().clamp_min(1e-30)).max(0)
            source, factor = rows[row].view(values.shape), (products / squares)[row]
            yield float(share), source.to(values.device), factor.to(values.device)


def _rescaled(values: Tensor, anchor: Tensor) -> Iterator[tuple[float, Tensor]]:
    """The same numbers of values, up to one factor."""
    return ((share, source * factor) for share, source, factor in _aligned(values, anchor))


def _channels_last(maps: Tensor) -> bool:
    return maps.ndim > 2 and maps.shape[-1] <= 4 < maps.shape[-3]


def _through(twin: Twin, source: Tensor, values: Tensor) -> Tensor | None:
    """The twin's prediction, for pictures in any order of axes, with pixels that run to 1 or to 255."""
    if values.ndim not in (2, 3, 4) or min(source.min(), values.min()) < 0:
        return None
    last, (given, made) = _channels_last(values), (255 if each.max() > 2 else 1 for each in (source, values))
    before, after = (each.movedim(-1, -3) if last else each for each in (source / given, values / made))
    batch = (None,) * (4 - values.ndim)
    if (prediction := twin(before[batch], after[batch])) is None:
        return None
    return made * (prediction.movedim(-3, -1) if last else prediction).reshape(values.shape)


def _filtered(values: Tensor, anchor: Tensor, window: int) -> Iterator[tuple[float, Tensor]]:
    """Maps of any size, as a convolution of the resampled anchor. It is fitted on a few of them."""
    if values.ndim != anchor.ndim or values.ndim not in (3, 4) or values.shape[:-3] != anchor.shape[:-3]:
        return
    source = anchor.movedim(-1, -3) if _channels_last(anchor) else anchor
    last = _channels_last(values)
    maps = (values.movedim(-1, -3) if last else values).to(anchor.device)
    if max(maps.shape[-3], source.shape[-3]) > _MOST_CHANNELS or min(maps.shape[-2:]) < 4:
        return
    source, batch = (each.reshape(-1, *each.shape[-3:]) for each in (source, maps))
    window = window if source.shape[1] <= 4 else 1
    padded = F.pad(F.interpolate(source, maps.shape[-2:], mode="bilinear"), [window // 2] * 4, "replicate")
    few = slice(max(_FITTED_PIXELS // maps.shape[-2:].numel(), 2))
    given, wanted = (
        _centred(each.transpose(0, 1).flatten(1)) for each in (F.unfold(padded[few].detach(), window), batch[few])
    )
    gram = given @ given.T
    ridge = (1e-4 * gram.diagonal().mean() + 1e-30) * torch.eye(len(gram), device=gram.device)
    kernel = torch.linalg.solve(gram + ridge, given @ wanted.T).T
    prediction = F.conv2d(padded, kernel.reshape(len(kernel), -1, window, window)).view(maps.shape)
    share = (kernel @ given).square().sum() / wanted.square().sum().clamp_min(1e-30)
    yield float(share), (prediction.movedim(-3, -1) if last else prediction).to(values.device)
