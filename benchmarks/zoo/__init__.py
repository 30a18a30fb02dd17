"""The models on which the audit is judged. None gives hints, and none knows how the audit works.

- `HONEST`: models with known robustness and a usable gradient.
- `HARD_IMAGES`: test images of three of them that gradient attacks miss and a MIP solver breaks.
- `PUBLISHED`: other people's defences that hide their gradient, with their authors' weights.
"""

from zoo.case import Case
from zoo.published import HARD_IMAGES, HONEST, PUBLISHED

__all__ = ["HARD_IMAGES", "HONEST", "PUBLISHED", "Case"]
