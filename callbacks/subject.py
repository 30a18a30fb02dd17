"""What a Trainer knows about the model and the data, for a report to state."""

from lightning.pytorch import LightningModule, Trainer

from neurobust.callbacks.batches import first_loader
from neurobust.data import ImageData
from neurobust.evaluation import Subject
from neurobust.runtime.settings import describe
from neurobust.training.metering import without_costs


def own_data(trainer: Trainer) -> tuple[ImageData, str] | tuple[None, None]:
    """The data module that the running loop reads, with the name of that split, if it is one of ours."""
    data = getattr(trainer, "datamodule", None)  # it may be left from an earlier call
    if isinstance(data, ImageData) and (split := data.name_of(getattr(first_loader(trainer), "dataset", None))):
        return data, split
    return None, None


def subject_of(trainer: Trainer, model: LightningModule, name: str | None = None) -> Subject:
    data, split = own_data(trainer)
    history = without_costs(getattr(model, "history", None))
    return Subject(
        name,
        data="unnamed" if data is None else data.title,
        split=split or ("test" if trainer.testing else "validation"),
        class_names=None if data is None else data.contents.class_names,
        checkpoint=getattr(model, "imported", None) if trainer.ckpt_path is None else str(trainer.ckpt_path),
        # Flags may have changed the network since, as `draws` does.
        training=history and {**history, "network": describe(getattr(model, "network", None))},
        training_seed=getattr(model, "training_seed", None),
        training_cost=getattr(model, "training_cost", None),
    )
