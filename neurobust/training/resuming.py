"""Compares a checkpoint with the model and the data that it is about to be used with."""

import zlib
from collections.abc import Mapping
from typing import Any

from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.runtime.settings import arguments_of
from neurobust.storage.checkpoints import Checkpoint

# Stored in checkpoints, so that `fit --ckpt_path` goes on as the run began.
TRAINER_SETTINGS = (
    "max_epochs",
    "max_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "check_val_every_n_epoch",
)


def training_checksum(data: ImageData) -> int:
    """Tells one set of training images and labels from another, wherever its files are."""
    split = data.train_split
    return zlib.crc32(split.images.contiguous().numpy().data, zlib.crc32(split.labels.contiguous().numpy().data))


def facts_about(data: ImageData) -> dict[str, Any]:
    """What `check_data` will need to know about the data of a training run."""
    sizes = None if data.contents.train is None else [len(data.contents.train), len(data.held_out_split)]
    return {"class_names": data.contents.class_names, "root": str(data.root), "sizes": sizes}


def adapt_data(stored: Checkpoint, data: ImageData, fitting: bool) -> None:
    """Matches the data's classes to the checkpoint's by name. Of data that it never saw, all images can be scored."""
    if (then := stored.run["data"]) is None:
        data.expect_foreign_weights(fitting)
        return
    data.match_classes(then["class_names"])
    as_many = then["sizes"] and then["sizes"][0] == len(data.contents.train or ())  # the same data, moved
    if not (fitting or as_many or then["root"] == str(data.root)):
        data.score_all()


def check_data(stored: Checkpoint, data: ImageData) -> None:
    """Refuses data on which the checkpoint would get a wrong score without any sign of it."""
    if (then := stored.run["data"]) is None:
        return
    now = facts_about(data)
    if then["root"] == now["root"] and then["sizes"] and arguments_of(data).get("test_only") and not now["sizes"]:
        raise InputError(f"{stored.path} was trained on pictures in {data.root}, so they cannot all be test images.")
    if data.evaluation_split()[0] == "held-out" and then["root"] == now["root"] and then["sizes"] != now["sizes"]:
        raise InputError(
            f"{stored.path} was trained with another held_out, or on another number of images, so images that are "
            "held out now may have been trained on. Score it on test images."
        )


def check_resumable(stored: Checkpoint, arguments: Mapping[str, Any] | None = None) -> None:
    """Refuses to go on training where the optimiser's state is missing, or is not the kind that `arguments` name."""
    if not stored.has_optimizer:
        raise InputError(
            f"{stored.path} holds only weights, so its training cannot be resumed. "
            "To start a new fit from them, give it as --weights in place of --ckpt_path."
        )
    for name, usual in (("optimizer", "adam"), ("schedule", "constant")):
        old = (stored.model["init_args"] or {}).get(name, usual)
        if arguments is not None and old != arguments.get(name, usual):
            raise InputError(f"{stored.path} was trained with {name} {old}, which a resumed run cannot change.")


def apply_settings(saved: dict[str, Any], stored: Checkpoint, arguments: Mapping[str, Any]) -> None:
    """Writes changed settings into the saved optimiser, whose own would otherwise silently win."""
    old = stored.model["init_args"] or {}
    groups = [group for state in saved["optimizer_states"] for group in state["param_groups"]]
    if (decay := arguments.get("weight_decay")) != old.get("weight_decay", decay):
        for group in groups:
            group["weight_decay"] = decay
    if (rate := arguments.get("learning_rate", 0)) != (old_rate := old.get("learning_rate", rate)):
        for group in groups:
            group["lr"] = rate * (group["lr"] / old_rate if old_rate else 1)
        for scheduler in saved["lr_schedulers"]:
            scheduler["base_lrs"] = [rate] * len(scheduler["base_lrs"])
