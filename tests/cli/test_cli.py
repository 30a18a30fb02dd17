import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import neurobust
from neurobust.report import Comparison
from tests import miniature
from tests.miniature import QUICK, TINY_AKORN, on_host, record_of


def printed_config(cli, capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        cli(*words, "--print_config")
    assert stopped.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_opl_runs_from_pretraining_to_a_report(fit, cli):
    pretrained = fit("opl/pretrain-cifar10", "-c", "opl/small", *TINY_AKORN, "--model.projection_dim", 8) / "last.ckpt"
    assert not (cli("validate", "--ckpt_path", pretrained) / "report.json").exists()
    assert "Fine-tune it first" in cli.fails("validate", "--ckpt_path", pretrained, "-c", "eval/pgd")
    start = ["opl/finetune-cifar10", *TINY_AKORN, "--model.pretrained", pretrained]
    run = fit(*start, *QUICK, "--trainer.max_epochs", 2, "--monitor", "val/robust_accuracy")
    assert len(EventAccumulator(str(run)).Reload().Scalars("val/robust_accuracy")) == 2

    other = ["fit", "-c", run / "config.yaml"]
    assert "channels = 2, not 4" in cli.fails(*other, "--model.network.channels", 4)
    assert "steps = 1, not 2" in cli.fails(*other, "--model.network.steps", 2)
    assert "fit --weights cnn-mnist" in cli.fails(*other, "--model.pretrained", "cnn-mnist")
    pretrained.unlink()
    record = record_of(cli("validate", "--ckpt_path", run / "best.ckpt", *QUICK, "--model.network.draws", 2))
    assert (record["model"]["random"], record["model"]["averaged_draws"]) == (True, 2)


def test_flags_beat_presets_and_presets_beat_the_checkpoint(fit, cli, capsys, tmp_path):
    checkpoint = fit("baseline/cnn-mnist", "--model.learning_rate", 0.5, "--model.augmentation.shift", 2) / "last.ckpt"
    (tmp_path / "own.yaml").write_text("model: {init_args: {weight_decay: 0.1}}\ndata: {init_args: {batch_size: 3}}")
    words = ["validate", "--data.batch_size=5", "-c", "own.yaml", f"--ckpt_path={checkpoint}"]
    config = printed_config(cli, capsys, *words)
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    assert (model["learning_rate"], model["augmentation"]["shift"], model["weight_decay"]) == (0.5, 2, 0.1)
    assert data["batch_size"] == 5


def test_a_config_saved_on_windows_means_the_same(cli, capsys, tmp_path):
    text = "model:\n  init_args:\n    learning_rate: 1e-4\nrobustness:\n  norm: Linf\n  eps: 8/255\n"
    (tmp_path / "own.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config = printed_config(cli, capsys, "fit", "-c", "baseline/cnn-mnist", "-c", "own.yaml")
    assert (config["model"]["init_args"]["learning_rate"], config["robustness"]["eps"]) == (1e-4, "8/255")


def test_a_config_may_hold_emoji_and_empty_groups_but_no_key_twice(cli, capsys, tmp_path):
    text = "trainer:\n  # max_epochs: 1\nrobustness:\n  name: café ✅ 🧠\n"
    (tmp_path / "own.yaml").write_bytes(text.encode())
    words = ["fit", "-c", "baseline/cnn-mnist", "-c", "own.yaml"]
    config = printed_config(cli, capsys, *words)
    assert (config["robustness"]["name"], config["trainer"]["default_root_dir"]) == ("café ✅ 🧠", "runs")
    (tmp_path / "own.yaml").write_bytes(f"{text}robustness:\n  eps: 0.1\n".encode())
    assert "robustness is on line 3 and again on line 5" in cli.fails(*words)


def test_attacks_in_yaml_take_dotted_overrides(fit, cli, tmp_path):
    checkpoint = fit("baseline/fc-mnist") / "last.ckpt"
    attacks = {
        "mine": {"class_path": "neurobust.attacks.PGD", "init_args": {"steps": 3, "restarts": 2}},
        "other": {"class_path": "Transfer", "init_args": {"source": str(checkpoint)}},
    }
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"robustness": {"attacks": attacks}}))
    folder = cli("validate", "--ckpt_path", checkpoint, "-c", "own.yaml", "--robustness.attacks.mine.steps", 2)
    mine, other = record_of(folder)["attacks"]
    assert (mine["settings"]["init_args"]["steps"], mine["settings"]["init_args"]["restarts"]) == (2, 2)
    assert other["access"] == "transfer"


def test_a_purifier_stands_alone_and_a_classifier_given_later_wins(fit, cli):
    first, second = (fit("baseline/cnn-mnist", "--seed_everything", seed) / "last.ckpt" for seed in (1, 2))
    purifier = fit("pc/mnist", "--model.classifier", first) / "last.ckpt"
    assert_close(neurobust.load(purifier).classifier.state_dict(), neurobust.load(first).network.state_dict())
    first.unlink()
    assert record_of(cli("validate", "--ckpt_path", purifier, *QUICK))["name"] == "PCnetPurifier (PCnet, CNN)"
    resumed = cli("fit", "--ckpt_path", purifier, "--model.classifier", second, "--trainer.max_epochs", 2)
    expected = neurobust.load(second).network.state_dict()
    assert_close(neurobust.load(resumed / "last.ckpt").classifier.state_dict(), expected)
    assert_close(neurobust.load(purifier, classifier=second).classifier.state_dict(), expected)


def test_a_resumed_fit_keeps_its_trainer_settings_and_the_first_run(fit, cli):
    first = fit("baseline/fc-mnist", "--trainer.gradient_clip_val", 0.5, "--data.held_out", 0)
    before = {path: path.read_bytes() for path in first.iterdir()}
    second = cli("fit", "--ckpt_path", first / "last.ckpt", "--trainer.max_epochs", 2)
    assert yaml.safe_load((second / "config.yaml").read_text())["trainer"]["gradient_clip_val"] == 0.5
    assert on_host(second / "last.ckpt")["global_step"] == 10
    assert {path: path.read_bytes() for path in first.iterdir()} == before


def test_a_saved_config_repeats_the_run(fit, cli):
    first = fit("baseline/cnn-mnist", "--model.augmentation.shift", 2)
    second = cli("fit", "-c", first / "config.yaml")
    assert_close(*(neurobust.load(run / "last.ckpt").state_dict() for run in (first, second)), rtol=0, atol=0)


def test_networks_take_their_shape_from_a_users_data(cli, tmp_path):
    np.savez(tmp_path / "own.npz", train_x=miniature.pixels(20, 9, 13, 2), train_y=np.arange(20) % 3)
    own = ["--data", "Npz", "--data.root", "own.npz", "--trainer.max_epochs", 1]
    for preset, more in (("baseline/cnn-mnist", []), ("pc/mnist", []), ("opl/finetune-cifar10", TINY_AKORN)):
        model = neurobust.load(cli("fit", "-c", preset, *own, *more) / "last.ckpt")
        assert model(torch.rand(4, 2, 9, 13)).shape == (4, 3)
    assert "needs 3" in cli.fails("fit", "-c", "baseline/cnn-mnist", *own, "--model.network.num_classes", 7)


def test_a_users_class_is_instantiated_only_when_they_name_it(fit, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, width: int = 3):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(784, width), nn.Linear(width, 10))\n"
    )
    checkpoint = fit("baseline/fc-mnist", "--model.network", "my_net.Net", "--model.network.width", 5) / "last.ckpt"
    assert "--trust my_net.Net" in cli.fails("validate", "--ckpt_path", checkpoint)
    assert record_of(cli("validate", "--ckpt_path", checkpoint, "--trust", "my_net.Net", *QUICK))["data"]["images"] == 2
    assert neurobust.load(checkpoint, trust=["my_net.Net"]).network[1].out_features == 5


@pytest.mark.parametrize(
    "network",
    [
        {"class_path": "os.mkdir", "init_args": {"path": "ran"}},
        {"class_path": "neurobust.storage.checkpoints.Path", "init_args": {}},
        {"class_path": "neurobust.storage.files.new_folder", "init_args": {"wanted": "ran"}},
        "some_module.Net",
    ],
)
def test_a_checkpoint_cannot_name_code_to_run(network, fit, cli, tmp_path):
    saved = on_host(fit("baseline/fc-mnist") / "last.ckpt")
    saved["neurobust"]["model"]["init_args"]["network"] = network
    torch.save(saved, tmp_path / "edited.ckpt")
    message = cli.fails("validate", "--ckpt_path", "edited.ckpt")
    assert "not one of neurobust's models" in message or "must be of type Module" in message


def test_bad_checkpoints_are_named(fit, cli, tmp_path):
    good = fit("baseline/fc-mnist") / "last.ckpt"
    (tmp_path / "cut.ckpt").write_bytes(good.read_bytes()[:2000])
    torch.save({"weight": torch.ones(1)}, tmp_path / "foreign.ckpt")
    newer = on_host(good)
    newer["neurobust"]["format_version"] += 1
    torch.save(newer, tmp_path / "newer.ckpt")
    for name, cause in (("cut", "truncated"), ("foreign", "not saved by neurobust"), ("newer", "Upgrade")):
        message = cli.fails("validate", "--ckpt_path", f"{name}.ckpt")
        assert f"{name}.ckpt" in message and cause in message
    assert "does not fit this model" in cli.fails("validate", "--ckpt_path", good, "--model.network.hidden", "[3]")
    assert "the data needs [3, 32, 32]" in cli.fails("validate", "--ckpt_path", good, "--data", "CIFAR10")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit -c baseline/cnn-mnst", "Did you mean baseline/cnn-mnist?"),
        ("fit -c baseline/cnn-mnist --trainer.max_epoch_s 1", "max_epoch_s"),
        ("fit -c baseline/cnn-mnist --model.learnin_rate 1", "error: model: Option 'learnin_rate' is not accepted.\n"),
        ("fit", "Start from a preset"),
        ("fit -c baseline/cnn-mnist --model.learning_rate -1", "error: learning_rate must be at least 0"),
        ("fit -c ~own.yaml", "neither a file nor a preset"),
        ("fit -c baseline/cnn-mnist --data Npz --data.root ~own.npz", "There is no .npz file at"),
        ("fit --model.network my_nets.Net", "as in --model Classifier"),
        ("fit -c baseline/cnn-mnist --model.network no_nets.Net", "network: Problem with given class_path"),
        ("fit -c baseline/cnn-mnist --robustness.eps 8", "Did you mean 8/255?"),
        ("fit -c baseline/cnn-mnist --robustness.attacks pdg", "one of audit"),
        ("fit -c baseline/cnn-mnist --trainer.accelerator gpus", "gpus"),
        ("fit -c baseline/cnn-mnist --monitor val/acuracy", "val/acuracy"),
        ("fit -c baseline/cnn-mnist -c eval/pgd --data.held_out 0", "needs validation images"),
        ("fit -c baseline/cnn-mnist --data.root nowhere", "train-images-idx3-ubyte.gz"),
        ("fit -c baseline/cnn-mnist --data ImageFolder --data.root nowhere", "There is no folder at"),
        ("fit -c pc/mnist --model.classifier none.ckpt", "no checkpoint file at none.ckpt"),
        ("fit -c opl/finetune-cifar10 -c opl/small --model.pretrained none.ckpt", "no checkpoint file at none.ckpt"),
        ("validate --ckpt_path none.ckpt", "no checkpoint file at none.ckpt"),
        ("validate -c baseline/cnn-mnist", "needs --ckpt_path"),
        ("fit -c opl/finetune-cifar10 --model.network.chanels 2", "Option 'chanels' is not accepted.\n"),
        ("fit -c opl/finetune-cifar10 -c opl/small -c opl/resnet50", "must be of type AKOrN"),
        ("fit -c baseline/cnn-mnist --model.ema_decay 1", "ema_decay must be"),
        ("fit -c baseline/cnn-mnist --model.adversary.eps 8", "Did you mean 8/255?"),
        ("fit -c baseline/cnn-mnist -c eval/dynamics", "need an AKOrN"),
        ("fit -c baseline/cnn-mnist -c eval/opl-transfer", "--robustness.attacks.transfer.source"),
        ("fit -c opl/pretrain-cifar10 -c opl/small --knn.images 0 --monitor val/knn_accuracy", "needs the kNN probe"),
        ("flops -c baseline/cnn-mnist --trainer.max_epochs -1", "needs an end"),
        ("reproduce opl/table-7", "opl/table-6, opl/table-8"),
    ],
)
def test_a_mistake_ends_in_one_message_and_writes_nothing(words, message, cli, data_root, tmp_path):
    (tmp_path / "data").symlink_to(data_root)
    assert message in cli.fails(*words.split())


def test_101_images_on_two_ranks_count_as_101(cli, digits, tmp_path):
    images, labels = digits.test.images[:101], digits.test.labels[:101]
    np.savez(tmp_path / "own.npz", train_x=images[:60], train_y=labels[:60], test_x=images, test_y=labels)

    def on_two_ranks(*words):
        ranks = ["--trainer.accelerator", "cpu", "--trainer.devices", 2, "--trainer.strategy", "ddp"]
        command = [sys.executable, "-m", "neurobust", *map(str, [*words, *ranks])]
        subprocess.run(command, check=True, timeout=240, env={**os.environ, "OMP_NUM_THREADS": "1"})

    data = ["--data", "Npz", "--data.root", "own.npz", "--data.batch_size", 10]
    on_two_ranks("fit", "-c", "pc/mnist", *data, "--trainer.max_epochs", 1, *QUICK, "--robustness.images", 5)
    (checkpoint,) = tmp_path.glob("runs/*/last.ckpt")
    on_two_ranks("validate", "--ckpt_path", checkpoint, "-c", "eval/pgd", "--robustness.effort", 0.1)
    (folder,) = tmp_path.glob("runs/*validate*")
    record, accuracy = record_of(folder), (neurobust.load(checkpoint)(images / 255).argmax(1) == labels).sum() / 101
    assert record["data"]["images"] == record["attacks"][0]["images"] == 101
    assert record["accuracy"]["expected"]["clean"]["value"] == pytest.approx(accuracy)
    assert EventAccumulator(str(folder)).Reload().Scalars("val/accuracy")[0].value == pytest.approx(accuracy)


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_a_resumed_fit_takes_a_new_learning_rate_but_no_new_optimiser(schedule, fit, cli):
    first = fit("baseline/fc-mnist", "--model.schedule", schedule) / "last.ckpt"
    resume = ["fit", "--ckpt_path", first, "--trainer.max_epochs", 2]
    second = cli(*resume, "--model.learning_rate", 0) / "last.ckpt"
    assert on_host(second)["global_step"] == 8
    assert_close(neurobust.load(second).state_dict(), neurobust.load(first).state_dict(), rtol=0, atol=0)
    assert "cannot change" in cli.fails(*resume, "--model.optimizer", "adam")


def test_only_runs_that_differ_in_their_seed_alone_share_a_row(fit, cli):
    for seed, rate in ((1, 0.1), (2, 0.1), (3, 0.2)):
        classifier = fit("baseline/fc-mnist", "--seed_everything", seed, "--model.learning_rate", rate) / "last.ckpt"
        purifier = fit("pc/mnist", "--seed_everything", seed, "--model.classifier", classifier) / "last.ckpt"
        for _ in range(2 if seed == 1 else 1):
            cli("validate", "--ckpt_path", purifier, *QUICK)
    assert sorted(row["runs"] for row in Comparison.find(["runs"]).rows) == [1, 2]


def test_a_checkpoint_is_not_scored_on_its_training_images_or_on_other_classes(cli, tmp_path):
    arrays = {"train_x": miniature.pixels(20, 8, 8), "train_y": np.arange(20) % 2}
    np.savez("own.npz", **arrays, class_names=["cat", "dog"])
    np.savez("other.npz", **arrays, class_names=["dog", "cow"])
    run = cli("fit", "-c", "baseline/fc-mnist", "--data", "Npz", "--data.root", "own.npz", "--trainer.max_epochs", 1)
    validate = ["validate", "--ckpt_path", run / "last.ckpt", *QUICK]
    assert "may have been trained on" in cli.fails(*validate, "--data.held_out", 9)
    assert "classes that the model lacks" in cli.fails(*validate, "--data.root", "other.npz")
    first = cli(*validate)
    assert record_of(first)["data"]["split"] == "held-out"
    again = record_of(cli(*validate, "--data.root", first / "adversarial.npz"))
    assert again["accuracy"]["expected"]["clean"] == record_of(first)["accuracy"]["expected"]["robust"]


def test_a_checkpoints_own_file_name_is_not_a_trusted_class(fit, cli, tmp_path):
    saved = on_host(fit("baseline/fc-mnist") / "last.ckpt")
    saved["neurobust"]["model"]["class_path"] = "model.ckpt"
    torch.save(saved, "model.ckpt")
    (tmp_path / "model.py").write_text("open('ran', 'w').close()")
    assert "not one of neurobust's models" in cli.fails("validate", "--ckpt_path", "model.ckpt")


class Terminate(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            signal.raise_signal(signal.SIGTERM)


def test_a_terminated_fit_does_not_end_as_if_it_had_finished(fit):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stopped:
        fit("baseline/fc-mnist", "--trainer.max_epochs", 3, "--trainer.callbacks+", "tests.cli.test_cli.Terminate")
    signal.signal(signal.SIGTERM, handler)
    assert stopped.value.code == 143


def test_a_filter_is_validated_without_being_fitted(fit, cli, data_root):
    model = ["--model", "PCnetPurifier", "--model.network", "Threshold"]
    model += ["--model.classifier", fit("baseline/fc-mnist") / "last.ckpt"]
    folder = cli("validate", *model, "--data", "MNIST", "--data.root", data_root, *QUICK)
    assert record_of(folder)["name"] == "PCnetPurifier (Threshold, FCnet)"
