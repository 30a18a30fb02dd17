"""Trains three models on the bundled sample of MNIST and attacks them, in a few minutes on two cores."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import TQDMProgressBar

from neurobust.assets import MNIST_SAMPLE
from neurobust.data import MNIST, Npz
from neurobust.data.augmentation import Augmentation
from neurobust.evaluation import Subject, evaluate
from neurobust.networks import CNN
from neurobust.notices import quiet_lightning
from neurobust.report import Comparison, Report
from neurobust.training.classifier import Classifier
from neurobust.training.method import Method
from opl import AKOrN, AKOrNClassifier, XPhiNetPretrain
from pcdefense import PCnetPurifier

_ATTACKED_IMAGES = 200
_EFFORT = 0.2


def run_demo(folder: Path) -> Comparison:
    """Writes a checkpoint and a report for each model into its own subfolder."""
    data, oscillators = Npz(MNIST_SAMPLE, batch_size=64, held_out=0), partial(AKOrN, channels=8, in_channels=1)

    def train(key: str, title: str, model: Method, **settings: Any) -> Path:
        print(f"Training {title}", flush=True)
        trainer = Trainer(
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            limit_val_batches=0,
            callbacks=[TQDMProgressBar(refresh_rate=10)],
            **settings,
        )
        trainer.fit(model, data)
        trainer.save_checkpoint(folder / key / "last.ckpt", weights_only=True)
        model.to(trainer.strategy.root_device)
        return folder / key / "last.ckpt"

    def attack(key: str, title: str, model: Method) -> Report:
        print(f"Attacking {title}", flush=True)
        assert data.contents.test is not None
        report = evaluate(
            model,
            *data.contents.test[:_ATTACKED_IMAGES],
            eps=MNIST.usual_eps["linf"],
            unlabelled=data.train_split.images,
            effort=_EFFORT,
            draws=10,
            subject=Subject(title, "MNIST", "test", checkpoint=str(folder / key / "last.ckpt")),
        )
        report.save(folder / key)
        if report.typed.stopped:
            raise KeyboardInterrupt
        return report

    with quiet_lightning(logging.WARNING):
        seed_everything(0, verbose=False)
        cnn = Classifier(
            CNN(channels=(8, 16), hidden=(64,)),
            learning_rate=1e-2,
            schedule="cosine",
            augmentation=Augmentation(shift=1),
        )
        purifier = PCnetPurifier(train("cnn", "a CNN", cnn, max_epochs=5))
        train("pcnet", "a PCnet in front of it", purifier, max_epochs=3)
        views = Augmentation(min_crop_area=0.5, shift=2)
        pretraining = XPhiNetPretrain(oscillators(), projection_dim=128, learning_rate=1e-3, augmentation=views)
        pretrained = train("xphinet", "X-PhiNet, without labels", pretraining, max_steps=50, gradient_clip_val=1.0)
        opl = AKOrNClassifier(
            oscillators(), pretrained, learning_rate=3e-3, schedule="cosine", augmentation=Augmentation()
        )
        train("opl", "AKOrN, from X-PhiNet", opl, max_epochs=4, gradient_clip_val=1.0)
        models = (("cnn", "CNN", cnn), ("pcnet", "PCnet + CNN", purifier), ("opl", "X-PhiNet + AKOrN", opl))
        return Comparison([attack(*each) for each in models])
