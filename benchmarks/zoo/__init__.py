"""The models on which the audit is judged. None gives hints, and none knows how the audit works.

- `HONEST`: models with known robustness and a usable gradient.
- `HARD_IMAGES`: test images of three of them that gradient attacks miss and a MIP solver breaks.
- `PUBLISHED`: other people's defences that hide their gradient, with their authors' weights.
- `DEFENCES`: more that do, around briefly trained networks, each with an adaptive attack written by hand.
- `HELD_OUT`: three more of that kind, written without sight of the audit's rules.
- `UNSEEN`: five more, written in the same way, with the habits of their authors' code.
"""

from zoo.case import Case
from zoo.defences import DEFENCES, Defence
from zoo.held_out import HELD_OUT
from zoo.published import HARD_IMAGES, HONEST, PUBLISHED
from zoo.scoring import expected_accuracy, plain_pgd
from zoo.unseen import UNSEEN

__all__ = [
    "DEFENCES",
    "HARD_IMAGES",
    "HELD_OUT",
    "HONEST",
    "PUBLISHED",
    "UNSEEN",
    "Case",
    "Defence",
    "expected_accuracy",
    "plain_pgd",
]
