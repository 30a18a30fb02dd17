"""New runs from bundled models, and checkpoints on data that lists its classes in another order."""

import re
import shlex

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import neurobust
from neurobust import Classifier, InputError
from neurobust.data import MNIST, Npz
from neurobust.networks import CNN
from neurobust.storage import checkpoints
from pcdefense import PCnetPurifier, Threshold
from tests.miniature import pixels, record_of

STILL = ["--model.learning_rate", 0, "--trainer.max_steps", 1, "--data.batch_size", 4]
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.mark.parametrize("name", ["cnn-mnist", "pcnet-mnist", "opl-cifar10"])
def test_a_bundled_model_is_fine_tuned_as_the_refusal_to_resume_it_says(name, cli, data_root):
    assert "as --weights in place of --ckpt_path" in cli.fails("fit", "--ckpt_path", name, "--data.root", data_root)
    run = cli("fit", "--weights", name, "--data.root", data_root, *STILL)
    before, after = (dict(neurobust.load(path).named_parameters()) for path in (name, run / "last.ckpt"))
    assert_close(after, before)
    tuned = checkpoints.read(run / "last.ckpt")
    assert tuned.run["sources"] == {"weights": checkpoints.read(name).recipe}
    assert tuned.run["training_cost"]["images"] == 4


def test_for_other_classes_only_the_last_layer_is_new(cli, trainer):
    np.savez("own.npz", train_x=pixels(20, 28, 28), train_y=np.arange(20) % 3)
    run = cli("fit", "--weights", "cnn-mnist", "--data", "Npz", "--data.root", "own.npz", *STILL)
    in_python = Classifier(CNN(num_classes=3), learning_rate=0)
    in_python.start_from("cnn-mnist")
    trainer().fit(in_python, Npz("own.npz"))
    for model in (neurobust.load(run / "last.ckpt"), in_python):
        assert_close(list(model.parameters())[:-2], list(neurobust.load("cnn-mnist").parameters())[:-2])
        assert model(torch.rand(1, 1, 28, 28)).shape == (1, 3)


def test_pretrained_takes_a_classifiers_backbone_or_names_the_command_that_takes_the_model(fit, cli, data_root):
    words = ["opl/finetune-cifar100", "--model.network.channels", 16, *STILL, "--model.pretrained"]
    tuned = neurobust.load(fit(*words, "opl-cifar10") / "last.ckpt").network
    assert_close((tuned.stem.weight, tuned.head.out_features), (neurobust.load("opl-cifar10").network.stem.weight, 100))
    advice = cli.fails("fit", "-c", *words, "cnn-mnist", "--data.root", data_root).partition("run: neurobust ")[2]
    assert (cli(*shlex.split(advice), "--data.root", data_root, *STILL) / "last.ckpt").is_file()


def test_a_loaded_model_trains_in_train_mode_and_names_its_source(trainer, data_root):
    model, modes = neurobust.load("cnn-mnist", learning_rate=0.1), []
    model.network.register_forward_hook(lambda network, *_: modes.append(network.training))
    trainer(limit_val_batches=0).fit(model, MNIST(data_root))
    assert modes == [True] and model.provenance()["training_cost"]["images"] == 36
    assert list(model.sources) == ["weights"]


def test_the_advice_for_a_purifier_before_an_unrecorded_classifier_works(trainer, data_root, tmp_path):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))

    model, runner, path = PCnetPurifier(network(), Threshold()), trainer(), tmp_path / "pc.ckpt"
    runner.fit(model, MNIST(data_root))
    runner.save_checkpoint(path)
    with pytest.raises(InputError) as refusal:
        neurobust.load(path)
    advice = re.search(r"neurobust.load\(.*\(\)\)", str(refusal.value))[0]
    assert_close(
        eval(advice, {"neurobust": neurobust, "path": path, "MyNet": network}).state_dict(), model.state_dict()
    )
    other = network()
    assert_close(neurobust.load(path, classifier=other).classifier.state_dict(), other.state_dict())
    assert not torch.equal(other[1].weight, model.classifier[1].weight)


@pytest.fixture
def named(cli, digits, cnn):
    """A checkpoint that knows its classes by name, and the same test images with the names sorted."""
    images, labels = digits.test[:100]
    np.savez("own.npz", train_x=images[:20], train_y=labels[:20], class_names=NAMES)
    resorted = np.array([sorted(NAMES).index(name) for name in NAMES])[labels]
    np.savez("sorted.npz", train_x=images, train_y=resorted, test_x=images, test_y=resorted, class_names=sorted(NAMES))
    torch.save(cnn.state_dict(), "net.pt")
    run = cli("fit", "-c", "baseline/cnn-mnist", "--weights", "net.pt", "--data=Npz", "--data.root=own.npz", *STILL)
    return run / "last.ckpt", (cnn(images).argmax(1) == labels).double().mean().item()


def test_classes_are_matched_by_name_wherever_a_checkpoint_meets_data(named, cli, trainer):
    path, accuracy = named
    assert accuracy > 0.9
    data = ["--data", "Npz", "--data.root", "sorted.npz"]
    purifier = ["--model", "PCnetPurifier", "--model.network", "Noise", "--model.network.deviation", 0]
    tuned = cli("fit", "--weights", path, *data, *STILL) / "last.ckpt"
    for model in (["--ckpt_path", path], ["--weights", tuned], [*purifier, "--model.classifier", path]):
        record = record_of(cli("validate", *model, *data, "--robustness.attacks", "{}"))
        assert record["accuracy"]["expected"]["clean"]["value"] == pytest.approx(accuracy)
        assert record["class_names"] == NAMES
    for model, start in ((neurobust.load(path), None), (Classifier(CNN()), path)):
        (metrics,) = trainer().validate(model, Npz("sorted.npz"), ckpt_path=start, verbose=False)
        assert metrics["val/accuracy"] == pytest.approx(accuracy)


def test_unsplit_images_are_all_scored_unless_they_may_be_the_training_images(cli):
    for name, count in (("own", 40), ("moved", 40), ("other", 30)):
        np.savez(f"{name}.npz", x=pixels(count, 8, 8), y=np.arange(count) % 2)
    run = cli("fit", "-c", "baseline/fc-mnist", "--data", "Npz", "--data.root", "own.npz", *STILL)
    validate = ["validate", "--ckpt_path", run / "last.ckpt", "--robustness.attacks", "{}", "--data.root"]
    scored = [record_of(cli(*validate, f"{name}.npz"))["data"]["images"] for name in ("own", "moved", "other")]
    assert scored == [4, 4, 30]
