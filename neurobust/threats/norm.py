"""What every norm is."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

Budget = float | Tensor  # one for all images, or one each in the shape that `per_image` gives


def per_image(values: Tensor) -> Tensor:
    """Shapes one value an image to broadcast against NCHW."""
    return values.view(-1, 1, 1, 1)


class Norm(ABC):
    """Measures changes to NCHW images. Write one as a frozen dataclass. Reports call it by its class's name.

    Attributes:
        usual_eps: The default budget.
        annealing_heat: An annealed backward pass starts at this many times the effect of a random change.
        rugged: Whether runs from different starts end far apart even on an ordinary network, so that restarts pay.
        takes_budgets: Whether `project` also takes a budget for each image, which makes the `minimal` suite quicker.
    """

    usual_eps: ClassVar[float]
    annealing_heat: ClassVar[float] = 1.0
    rugged: ClassVar[bool] = False
    takes_budgets: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def size(self, changes: Tensor) -> Tensor:
        """One number for each image."""

    @abstractmethod
    def project(self, candidates: Tensor, images: Tensor, eps: Budget) -> Tensor:
        """Brings candidates within `eps` of the images, and inside [0, 1]. It is a float unless `takes_budgets`."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most along `gradient`."""

    @abstractmethod
    def sample(self, images: Tensor, eps: float) -> Tensor:
        """A random change for each image, of size `eps` at most."""

    def step(self, gradient: Tensor, eps: Budget) -> Tensor:
        """A full step of an attack, before it is projected."""
        return eps * self.steepest(gradient)

    def budget_text(self, eps: float) -> str:
        """The budget as papers write it. Raises InputError for one that must be a mistake."""
        return f"{eps:g}"
