"""A resumed run is watched and judged as it began."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from neurobust.assets import MNIST_SAMPLE
from neurobust.attacks import PGD, Transfer
from neurobust.runtime.settings import describe
from tests.miniature import on_host

TRACKING = [
    "--robustness.eps=0.02",
    "--robustness.images=3",
    "--robustness.effort=0.1",
    "--monitor=val/robust_accuracy",
]


def resume(run, *words):
    return ["fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_epochs", 3, *words]


def test_a_resumed_run_has_the_same_settings_and_goes_on_tracking(fit, cli):
    first = fit("baseline/fc-mnist", *TRACKING, "--trainer.limit_val_batches", 1, "--knn.neighbours", 3)
    second = cli(*resume(first))
    before, after = (yaml.safe_load((run / "config.yaml").read_text()) for run in (first, second))
    for key in ("robustness", "knn", "monitor"):
        assert before[key] == after[key]
    assert after["trainer"]["limit_val_batches"] == 1
    assert len(EventAccumulator(str(second)).Reload().Scalars("val/robust_accuracy")) == 2
    untracked = cli(*resume(fit("baseline/fc-mnist")))
    assert "val/robust_accuracy" not in EventAccumulator(str(untracked)).Reload().Tags()["scalars"]


def test_the_best_checkpoint_is_that_of_the_whole_run_unless_its_score_means_something_else(fit, cli):
    def best_epoch(run):
        return on_host(run / "best.ckpt")["epoch"]

    first = fit("baseline/fc-mnist", *TRACKING, "--model.learning_rate", 0)  # so that no later epoch is better
    second = cli(*resume(first, "--robustness.every_n_epochs", 2))
    assert (second / "best.ckpt").read_bytes() == (first / "best.ckpt").read_bytes()
    assert f"Checkpoint: {second / 'best.ckpt'}" in cli.output
    assert best_epoch(cli(*resume(second, "--trainer.max_epochs", 4))) == 0
    assert best_epoch(cli(*resume(first, "--robustness.eps", 0.01))) == 1
    assert best_epoch(cli(*resume(first, "--monitor", "val/accuracy"))) == 1
    (first / "best.ckpt").unlink()
    assert best_epoch(cli(*resume(first))) == 1


def test_a_better_epoch_replaces_the_earlier_best_in_the_new_folder_only(cli):
    data = ["--data", "Npz", "--data.root", MNIST_SAMPLE, "--data.train_images", 500, "--model.optimizer", "adam"]
    first = cli("fit", "-c", "baseline/fc-mnist", *data, "--trainer.max_epochs", 1, "--monitor", "val/loss")
    second = cli(*resume(first))
    assert [on_host(run / "best.ckpt")["epoch"] for run in (first, second)] == [0, 2]


def test_attacks_that_can_no_longer_be_built_can_be_replaced(fit, cli):
    source = fit("baseline/fc-mnist") / "last.ckpt"
    attacks = {"transfer": describe(Transfer(source, PGD(1)))}
    Path("own.yaml").write_text(yaml.safe_dump({"robustness": {"attacks": attacks, "images": 2}}))
    first = fit("baseline/fc-mnist", "-c", "own.yaml")
    assert "robustness/transfer" in EventAccumulator(str(cli(*resume(first)))).Reload().Tags()["scalars"]
    source.unlink()
    assert str(source) in cli.fails(*resume(first))
    assert (cli(*resume(first, "-c", "eval/pgd")) / "last.ckpt").is_file()


@pytest.mark.parametrize(
    "change",
    [
        {"corruptions": "planted.Data"},
        {"corruptions": "planted"},
        {"norm": {"class_path": "planted.Norm", "init_args": {}}},
        {"attacks": {"a": {"class_path": "planted.Attack", "init_args": {}}}},
        {"attacks": {"a": {"class_path": "neurobust.attacks.Distilled", "init_args": {"pgd": "planted.Attack"}}}},
    ],
)
def test_stored_tracking_imports_nothing_that_it_names(change, fit, cli):
    Path("planted.py").touch()
    Path("planted").write_text("class_path: planted.Data")
    saved = on_host(fit("baseline/fc-mnist") / "last.ckpt")
    saved["neurobust"]["run"]["tracking"]["robustness"]["init_args"] |= change
    torch.save(saved, "last.ckpt")
    assert "last.ckpt" in cli.fails(*resume(Path()))
    assert "planted" not in sys.modules


def test_names_may_be_in_any_case_also_across_a_resume(fit, cli):
    words = "--model.optimizer SGD --model.schedule Cosine --monitor Val/Loss --robustness.attacks PGD"
    first = fit("Baseline/FC-MNIST", *words.split())
    saved = on_host(cli(*resume(first, "--model.optimizer", "Sgd")) / "last.ckpt")
    assert saved["neurobust"]["model"]["init_args"]["optimizer"] == "sgd" and len(saved["lr_schedulers"]) == 1
    assert saved["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.9
    assert "one of adam, sgd, muon, not 'AdamW'" in cli.fails(*resume(first, "--model.optimizer", "AdamW"))
