"""A purifier in front of a frozen classifier."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from neurobust.callbacks.batches import FirstImages
from neurobust.data import ImageData
from neurobust.data.splits import Split
from neurobust.errors import InputError
from neurobust.runtime.settings import arguments_of, at_least, recorded, require
from neurobust.storage import checkpoints
from neurobust.training.classifier import Classifier
from neurobust.training.method import Method
from pcdefense.base import FittedPurifier, Purifier
from pcdefense.pcnet import PCnet


class PCnetPurifier(Method):
    """Trains a purifier, and classifies images after it has cleaned them.

    Args:
        classifier: A checkpoint, a bundled model's name, or a module with its weights. It is never trained, and wins
            over one stored in a checkpoint of this purifier. With none, a PCnet or a Mixture classifies by itself.
        network: The purifier: a PCnet, a Mixture, a SparseCoder or a filter. The default is the paper's for MNIST.
        learning_rate: Adam's step size, along a PCnet's local rule or another purifier's gradient.
        stored_classifier: The module that receives the classifier's stored weights. Checkpoints set it.
    """

    @recorded
    def __init__(
        self,
        classifier: str | Path | nn.Module | None = None,
        network: Purifier | None = None,
        learning_rate: float = 1e-3,
        stored_classifier: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network = PCnet() if network is None else network
        require(Purifier, network=self.network)
        at_least(0, learning_rate=learning_rate)
        self.learning_rate = learning_rate
        if self.network.classifies:
            self.monitors = (*self.monitors, "val/pcnet_accuracy")
        if isinstance(classifier, str | Path):
            stored = checkpoints.read(classifier)
            classifier = stored.restore()
            self.sources["classifier"] = stored.recipe
        self._given = classifier is not None
        if isinstance(classifier, Method) and not classifier.gives_logits:
            raise InputError(f"The classifier is a {type(classifier).__name__}, from pretraining. Fine-tune it first.")
        self._given_weights = classifier.weights_in_use if isinstance(classifier, Method) else None
        self._given_names = classifier.class_names if isinstance(classifier, Method) else None
        if self._given_weights and "classifier" in self.sources:
            self.sources["classifier"] |= {"weights_in_use": self._given_weights}
        if isinstance(classifier, Classifier):
            classifier = classifier.network if classifier.use_ema else classifier.learner
        self.classifier = stored_classifier if classifier is None else classifier
        if self.classifier is not None:
            require(nn.Module, classifier=self.classifier)
            self.classifier.eval()
        elif not self.network.classifies:
            raise InputError(f"A {type(self.network).__name__} classifies nothing itself. Give --model.classifier.")
        if classifier is not None:
            self.register_load_state_dict_pre_hook(PCnetPurifier._keep_given_classifier)
        arguments_of(self).update(classifier=None, network=self.network, stored_classifier=self.classifier)

    @property
    def weights_in_use(self) -> str | None:
        return self._given_weights if self._given else self.sources.get("classifier", {}).get("weights_in_use")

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
        if stage == "fit" and self.trainer.world_size > 1 and not any(p.requires_grad for p in self.parameters()):
            raise InputError(f"A {type(self.network).__name__} has no work to share. Fit it on one device.")

    def match_classes(self, data: ImageData, fitting: bool) -> None:
        """Its classifier is frozen, so a fit cannot learn other classes."""
        if names := self._given_names or self.class_names:
            data.match_classes(names)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.classifier is not None:
            self.classifier.eval()
        return self

    def purify(self, images: Tensor) -> Tensor:
        """NCHW images in [0, 1], as the purifier leaves them."""
        return self.network.purify(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images) if self.classifier is None else self.classifier(self.purify(images))

    def adaptive_objectives(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """Lets the audit also attack the bare classifier."""
        return {} if self.classifier is None else {"around the purifier": self.classifier}

    def on_train_start(self) -> None:
        """Fits a purifier that needs all the images at once. Its epochs then only log their energy."""
        if not isinstance(self.network, FittedPurifier):
            return
        loader = self.trainer.train_dataloader
        if not isinstance(split := getattr(loader, "dataset", None), Split):
            seen = FirstImages(None)
            for batch in cast(Iterable[Any], loader):
                seen.add(batch)
            split = Split(*seen.gather(loader, self.trainer.world_size > 1))
        self.network.fit(split.images, split.labels)
        for weight in self.network.state_dict().values():  # each rank has drawn its own start
            weight.copy_(self.trainer.strategy.broadcast(weight.cpu()))

    def training_step(self, batch: Sequence[Tensor], index: int) -> None:
        for name, values in self.network.set_gradients(batch[0], batch[1], logits_of=self).items():
            self.log_mean(f"train/{name}", values)
        for weight in self.network.parameters():
            if weight.grad is not None:
                weight.grad = self.trainer.strategy.reduce(weight.grad, reduce_op="mean")
        cast(torch.optim.Optimizer, self.optimizers()).step()  # Lightning counts these, and saves nothing without

    def evaluate_batch(self, stage: str, images: Tensor, labels: Tensor) -> None:
        if self.trainer.sanity_checking and isinstance(self.network, FittedPurifier) and not self.network.fitted:
            return
        super().evaluate_batch(stage, images, labels)
        if self.classifier is not None:
            self.log_mean(f"{stage}/unpurified_accuracy", self.classifier(images).argmax(1) == labels)
        if self.network.classifies:
            self.log_mean(f"{stage}/pcnet_accuracy", self.network(images).argmax(1) == labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([{"params": list(self.network.parameters())}], self.learning_rate)
