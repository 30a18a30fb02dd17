"""What a Trainer knows about the model and the data, for a report to state."""

from typing import Any, Protocol, runtime_checkable

from lightning.pytorch import LightningModule, Trainer

from neurobust.callbacks.batches import first_loader
from neurobust.data import ImageData
from neurobust.evaluation import Subject


@runtime_checkable
class Traceable(Protocol):
    """A module that says where its weights came from, as every `Method` does."""

    def provenance(self) -> dict[str, Any]: ...


def own_data(trainer: Trainer) -> tuple[ImageData, str] | tuple[None, None]:
    """The data module that the running loop reads, with the name of that split, if it is one of ours."""
    data = getattr(trainer, "datamodule", None)  # it may be left from an earlier call
    if isinstance(data, ImageData) and (split := data.name_of(getattr(first_loader(trainer), "dataset", None))):
        return data, split
    return None, None


def subject_of(trainer: Trainer, model: LightningModule, name: str | None = None) -> Subject:
    data, split = own_data(trainer)
    origin = model.provenance() if isinstance(model, Traceable) else {}
    if trainer.ckpt_path is not None:
        origin["checkpoint"] = str(trainer.ckpt_path)
    return Subject(
        name,
        data="unnamed" if data is None else data.title,
        split=split or ("test" if trainer.testing else "validation"),
        class_names=None if data is None else data.contents.class_names,
        **origin,
    )
