"""A PCnet in front of a frozen classifier."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from neurobust import checkpoints
from neurobust.classifier import Classifier
from neurobust.errors import InputError
from neurobust.method import Method
from neurobust.settings import arguments_of, at_least, recorded, require
from pcdefense.pcnet import PCnet


class PCnetPurifier(Method):
    """Trains a PCnet by local learning, and classifies images after it has purified them.

    Args:
        classifier: A checkpoint, or a module with its weights. It is never trained, and wins over one stored in a
            checkpoint of this purifier. With none, the PCnet's own top layer classifies.
        network: The PCnet. The default is the paper's, for MNIST.
        learning_rate: Adam's step size along the local rule.
        stored_classifier: Set by checkpoints: the architecture that receives the classifier's stored weights.
    """

    monitors = (*Method.monitors, "val/pcnet_accuracy")

    @recorded
    def __init__(
        self,
        classifier: str | Path | nn.Module | None = None,
        network: PCnet | None = None,
        learning_rate: float = 1e-3,
        stored_classifier: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network = PCnet() if network is None else network
        require(PCnet, network=self.network)
        at_least(0, learning_rate=learning_rate)
        self.learning_rate = learning_rate
        if isinstance(classifier, str | Path):
            self.sources["classifier"] = checkpoints.read(classifier).recipe
            classifier = checkpoints.load(classifier)
        if isinstance(classifier, Classifier):
            classifier = classifier.network
        self.classifier = stored_classifier if classifier is None else classifier
        if self.classifier is not None:
            require(nn.Module, classifier=self.classifier)
            self.classifier.eval()
        if classifier is not None:
            self.register_load_state_dict_pre_hook(PCnetPurifier._keep_given_classifier)
        arguments_of(self).update(classifier=None, network=self.network, stored_classifier=self.classifier)

    def _keep_given_classifier(self, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
        prefix += "classifier."
        for key in [key for key in weights if key.startswith(prefix)]:
            del weights[key]
        weights.update(cast(nn.Module, self.classifier).state_dict(prefix=prefix))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.trainer.precision in ("16-mixed", "16-true", "bf16-true"):
            raise InputError(
                f"A PCnet learns in float32, not {self.trainer.precision}. Leave precision at its default."
            )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.classifier is not None:
            self.classifier.eval()
        return self

    def purify(self, images: Tensor) -> Tensor:
        """NCHW images in [0, 1], as the PCnet leaves them."""
        return self.network.purify(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images) if self.classifier is None else self.classifier(self.purify(images))

    def adaptive_objectives(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """Offers the audit a way around the purifier. It goes through it, and uses BPDA, by itself."""
        return {} if self.classifier is None else {"around the purifier": self.classifier}

    def training_step(self, batch: Sequence[Tensor], index: int) -> None:
        self.log_mean("train/energy", self.network.set_local_gradients(*batch))
        for weight in self.network.parameters():
            weight.grad = self.trainer.strategy.reduce(weight.grad, reduce_op="mean")
        cast(torch.optim.Optimizer, self.optimizers()).step()

    def evaluate_batch(self, stage: str, images: Tensor, labels: Tensor) -> None:
        super().evaluate_batch(stage, images, labels)
        if self.classifier is not None:
            self.log_mean(f"{stage}/pcnet_accuracy", self.network(images).argmax(1) == labels)
            self.log_mean(f"{stage}/unpurified_accuracy", self.classifier(images).argmax(1) == labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.learning_rate)
