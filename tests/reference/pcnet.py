"""PCnet as its equations read: the tests' oracle and the solver's baseline."""

import torch
from torch import Tensor

from pcdefense import PCnet


def explicit_euler(net: PCnet, images: Tensor, h: float = 0.02) -> Tensor:
    """Purifies by equations 3 and 4 on all the pixels, with every derivative taken at the old state."""
    m, w, b = ([weight.detach() for weight in part] for part in (net.prediction, net.correction, net.bias))
    v = [
        (2 * images - 1 if net.centre else images).flatten(1),
        *(images.new_zeros(len(images), len(each)) for each in w),
    ]
    e = [torch.zeros_like(each) for each in v[:-1]]
    for time, released in ((net.clamp_time, False), (net.release_time, True)):
        for _ in range(round(time / h)):
            rates = [each.tanh() for each in v[1:]]
            de = [v[i] - torch.addmm(b[i], rates[i], m[i].T) - e[i] for i in range(len(e))]
            up = [e[i] @ w[i].T * (1 - rates[i].square()) for i in range(len(e))]
            hidden = [v[i].add(up[i - 1] - e[i], alpha=h) for i in range(1, len(e))]
            v = [v[0].sub(e[0], alpha=h) if released else v[0], *hidden, v[-1].add(up[-1], alpha=h)]
            e = [error.add(change, alpha=h) for error, change in zip(e, de, strict=True)]
    return ((v[0] + 1) / 2 if net.centre else v[0]).clamp(0, 1).view_as(images)
