"""What a Trainer knows about the model and the data, for a report to state."""

from lightning.pytorch import LightningModule, Trainer

from neurobust.data import ImageData
from neurobust.evaluation import Subject
from neurobust.runtime.settings import describe
from neurobust.training.metering import without_costs


def subject_of(
    trainer: Trainer, model: LightningModule, data: ImageData | None, split: str | None, name: str | None
) -> Subject:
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
