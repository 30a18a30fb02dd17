"""A published model by its name."""

from typing import Any

import torch

from neurobust.runtime.settings import record
from neurobust.stock.libraries import open_model
from neurobust.stock.normalisation import Normalised


class Pretrained(Normalised):
    """A model of timm, torchvision or transformers that maps images in [0, 1] to logits. It starts in eval mode.

    It downloads what it names, so a checkpoint may build one only if it is trusted.

    Args:
        name: `timm/resnet18.a1_in1k`, `torchvision/resnet50` or `torchvision/resnet50.IMAGENET1K_V1`, or a repository
            or folder of transformers, such as `google/vit-base-patch16-224`.
        pretrained: Take the published weights. Without, they are random until you load your own.

    Attributes:
        model: The library's own module.
        declared: Its `mean` and `std`, its `classes`, and `prepare`: its library's scaling and cropping of a picture.
    """

    def __init__(self, name: str, pretrained: bool = True) -> None:
        with torch.random.fork_rng(devices=[], enabled=pretrained):  # the initial weights are thrown away
            model, declared = open_model(name, pretrained)
        super().__init__(model.eval(), declared.mean, declared.std, declared.origin)
        self.name, self.pretrained, self.declared = name, pretrained, declared
        record(self, {"name": name, "pretrained": pretrained})
        self.register_load_state_dict_pre_hook(_accept_bare_names)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = super().forward(images)
        return getattr(output, "logits", output)


def _accept_bare_names(module: Pretrained, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state dict of the library's own module fits too."""
    for name in module.model.state_dict():
        if prefix + name in weights and f"{prefix}model.{name}" not in weights:
            weights[f"{prefix}model.{name}"] = weights.pop(prefix + name)
