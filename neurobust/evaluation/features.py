"""Measures of learned features that need no training."""

import torch
import torch.nn.functional as F
from torch import Tensor

_TEMPERATURE = 0.1
_QUERIES_AT_ONCE = 1024


def nearest_class(queries: Tensor, bank: Tensor, labels: Tensor, neighbours: int) -> Tensor:
    """The vote of each query's nearest rows of `bank` by cosine, each weighing exp(cosine / 0.1) (Wu et al. 2018)."""
    bank, classes = F.normalize(bank), []
    for part in F.normalize(queries).split(_QUERIES_AT_ONCE):
        cosines, nearest = (part @ bank.T).topk(min(neighbours, len(bank)))
        votes = part.new_zeros(len(part), int(labels.max()) + 1)
        classes.append(votes.scatter_add_(1, labels[nearest], (cosines / _TEMPERATURE).exp()).argmax(1))
    return torch.cat(classes)


def spread(vectors: Tensor) -> float:
    """The RMS distance of unit vectors from their mean: 1 if they point all ways, and 0 if they all agree."""
    return float(F.normalize(vectors).var(0, correction=0).sum().sqrt())


def effective_rank(vectors: Tensor) -> float:
    """(sum v)^2 / sum v^2, over the variances v along the principal axes: k if k axes share the variance equally."""
    centred = vectors.double() - vectors.double().mean(0)
    products = centred.T @ centred if len(centred) > centred.shape[1] else centred @ centred.T
    return float((products.trace().square() / products.square().sum()).nan_to_num(0))
