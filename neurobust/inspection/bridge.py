"""Joins a tensor that has lost its history, as in NumPy, to the earlier tensor that it most resembles."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_SURE, _LIKELY = 0.8, 0.15  # shares of the variance that a fit explains
_MOST_CHANNELS = 256
_FITTED_PIXELS = 16_384


def bridge(tensor: Tensor, anchors: Sequence[Tensor], window: int = 1) -> Tensor | None:
    """The best linear prediction of `tensor` from an anchor or one image of it, or None if all are poor.

    Anchors are tried in order. They may differ from it in scale, in the order of axes, in channels and in size.
    With a `window` above 1, each pixel of a map is predicted from a square of that side.
    """
    if tensor.numel() < 8 or tensor.is_complex():
        return None
    values, best, most = tensor.detach().float(), None, _LIKELY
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


def _rescaled(values: Tensor, anchor: Tensor) -> Iterator[tuple[float, Tensor]]:
    """The same numbers of values, up to one factor."""
    layouts = [anchor, anchor.movedim(-3, -1), anchor.movedim(-1, -3)] if anchor.ndim >= 3 else [anchor]
    wanted = _centred(values.flatten().to(anchor.device))
    for layout in layouts:
        if values.numel() in (layout.numel(), layout.shape[1:].numel()):
            rows = layout.reshape(-1, values.numel())
            centred = _centred(rows.detach())
            products, squares = centred @ wanted, centred.square().sum(1).clamp_min(1e-30)
            share, row = (products.square() / squares / wanted.square().sum().clamp_min(1e-30)).max(0)
            yield float(share), (rows[row] * (products / squares)[row]).view(values.shape).to(values.device)


def _filtered(values: Tensor, anchor: Tensor, window: int) -> Iterator[tuple[float, Tensor]]:
    """Maps of any size, as a convolution of the resampled anchor. It is fitted on a few of them."""
    if values.ndim != anchor.ndim or values.ndim not in (3, 4) or values.shape[:-3] != anchor.shape[:-3]:
        return
    source = anchor.movedim(-1, -3) if anchor.shape[-1] <= 4 < anchor.shape[-3] else anchor
    last = values.shape[-1] <= 4 < values.shape[-3]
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
