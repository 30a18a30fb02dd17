"""What a Trainer knows about the model and the data, for a report to state."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from neurobust.data import ImageData
from neurobust.evaluation import Subject
from neurobust.settings import describe


def subject_of(trainer: Trainer, model: LightningModule, data: ImageData | None, name: str | None) -> Subject:
    checkpoint = None if trainer.ckpt_path is None else str(trainer.ckpt_path)
    history = getattr(model, "history", None)
    training = history and _without_paths({**history, "model": describe(model)})
    if data is None:
        return Subject(
            name, split="test" if trainer.testing else "validation", checkpoint=checkpoint, training=training
        )
    return Subject(name, data.title, data.evaluation_split()[0], data.contents.class_names, checkpoint, training)


def _without_paths(settings: Any) -> Any:
    """Each seed may have its own pretraining checkpoint, and each machine its own data folder."""
    if not isinstance(settings, dict):
        return settings
    return {key: bool(v) if key in ("pretrained", "root") else _without_paths(v) for key, v in settings.items()}
