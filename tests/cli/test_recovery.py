"""Runs that are killed or diverge, and files that are not what they claim to be."""

import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import neurobust
from neurobust import Classifier, InputError
from neurobust.assets import bundled
from neurobust.attacks import Transfer
from neurobust.data import MNIST
from neurobust.networks import CNN
from neurobust.runtime.jobs import Work
from neurobust.storage import SafeCheckpointIO, checkpoints
from neurobust.storage.jobs import SavedJobs
from opl import AKOrNClassifier
from pcdefense import PCnetPurifier
from tests.miniature import TINY_AKORN, on_host, tiny_akorn


class Killed(BaseException):
    pass


def test_a_kill_while_saving_leaves_the_previous_checkpoint(fit, tmp_path, monkeypatch):
    replace = Path.replace

    def killed_at_the_second(source, target):
        if target.name == "last.ckpt" and target.exists():
            raise Killed
        replace(source, target)

    monkeypatch.setattr(Path, "replace", killed_at_the_second)
    with pytest.raises(Killed):
        fit("baseline/fc-mnist", "--trainer.max_epochs", 2, "--data.held_out", 0)
    (last,) = tmp_path.glob("runs/*/last.ckpt")
    assert on_host(last)["epoch"] == 0


class SaveAtStart(Callback):
    def on_train_start(self, trainer, module):
        trainer.save_checkpoint("start.ckpt")


@pytest.mark.parametrize("words", ["opl/pretrain-cifar10 --model.projection_dim 8", "opl/finetune-cifar10 -c opl/ema"])
def test_a_resumed_run_starts_with_the_slow_encoder_the_ema_and_the_optimiser_as_saved(words, fit, cli):
    last = fit(*words.split(), *TINY_AKORN, "--data.train_images", 16, "--data.held_out", 0) / "last.ckpt"
    cli(
        "fit",
        "--ckpt_path",
        last,
        "--trainer.max_epochs",
        2,
        "--trainer.callbacks+",
        "tests.cli.test_recovery.SaveAtStart",
    )
    saved, resumed = (
        [each["state_dict"], each["optimizer_states"][0]["state"], each["global_step"]]
        for each in map(on_host, (last, "start.ckpt"))
    )
    assert_close(resumed, saved, rtol=0, atol=0)


def test_two_runs_in_one_second_get_two_folders(fit, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    first, second = fit("baseline/fc-mnist"), fit("baseline/fc-mnist")
    assert second.name == f"{first.name}-2" and (first / "last.ckpt").exists()


@pytest.mark.parametrize(
    ("step", "factor", "cause"), [(5, torch.nan, "the loss is not finite at step 6"), (8, 1e30, "the validation loss")]
)
def test_a_diverging_run_stops_at_once_and_keeps_the_last_good_epoch(step, factor, cause, trainer, data_root, tmp_path):
    class Ruin(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            for weight in module.parameters() if trainer.global_step == step else ():
                weight.data *= factor

    runner = trainer(max_epochs=3, callbacks=[Ruin(), ModelCheckpoint(tmp_path, "last")], enable_checkpointing=True)
    with pytest.raises(InputError, match=cause):
        runner.fit(Classifier(CNN()), MNIST(data_root, batch_size=8))
    assert on_host(tmp_path / "last.ckpt")["global_step"] == 4


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


def resume_an_evaluation(path):
    work = Work(0, torch.device("cpu"), Counter())
    work.store = SavedJobs(Path())
    work.once("job", int)


@pytest.mark.parametrize("content", ["code", "truncated", "text", "foreign"])
@pytest.mark.parametrize(
    "route",
    [
        neurobust.load,
        Classifier.load_from_checkpoint,
        PCnetPurifier,
        Transfer,
        lambda path: AKOrNClassifier(tiny_akorn(), path).start_fresh(),
        lambda path: checkpoints.read(path, SafeCheckpointIO().load_checkpoint(path, weights_only=False)),
        resume_an_evaluation,
    ],
    ids=["load", "load_from_checkpoint", "classifier", "transfer", "pretrained", "trainer", "resume_dir"],
)
def test_every_route_names_a_bad_file_and_runs_nothing_from_it(route, content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path("1-0.pt")  # an evaluation's first job
    torch.save({"weight": Touch() if content == "code" else torch.ones(1)}, path)
    if content in ("truncated", "text"):
        path.write_bytes(b"<html>" if content == "text" else bundled()["cnn-mnist"].read_bytes()[:-100])
    with pytest.raises(InputError, match=r"1-0\.pt"):
        route(path)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"data": "planted.Data"},
        {"model": "planted.Model"},
        {"model": {"class_path": "neurobust.attacks.PGD", "init_args": {}}},
        {"model": {"class_path": "neurobust.networks.CNN", "init_args": {"from_a_later_release": 1}}},
        {"format_version": "1"},
        {"run": {}},
    ],
)
def test_edited_settings_are_refused_by_the_files_name_and_import_nothing(change, cli, tmp_path):
    (tmp_path / "planted.py").touch()
    saved = checkpoints.read_tensors("cnn-mnist")
    torch.save(saved | {"neurobust": saved["neurobust"] | change}, "edited.ckpt")
    assert "edited.ckpt" in cli.fails("validate", "--ckpt_path", "edited.ckpt")
    assert "planted" not in sys.modules
