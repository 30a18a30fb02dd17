"""torchvision's random transforms, applied to a whole batch on its own device with a separate draw for each image."""

from .pipeline import Augmentation, plain_view

__all__ = ["Augmentation", "plain_view"]
