"""`--weights`: state dicts that other programs saved."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import neurobust
from neurobust import InputError
from neurobust.evaluation.identity import digest
from neurobust.storage.state_dicts import StateDict
from opl import AKOrN, AKOrNClassifier
from tests.miniature import QUICK, record_of
from tests.paths import FIXTURES
from tests.reference.akorn import PlainAKOrN

FORMAT_1 = FIXTURES / "format-1"


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def in_ema(weights):
    online = prefixed("online_model.", {name: torch.zeros_like(value) for name, value in weights.items()})
    return {"initted": torch.tensor(True), "step": torch.tensor(9), **online, **prefixed("ema_model.", weights)}


WRAPPINGS = {
    "bare": lambda weights: weights,
    "ema": in_ema,
    "nested": lambda weights: {"epoch": 3, "model_state_dict": weights},
    "nested ema": lambda weights: {"model_state_dict": in_ema(weights)},
    "slow encoder": lambda weights: {**prefixed("0.", weights), "1.0.weight": torch.ones(2, 2)},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_authors_weights_validate_in_every_wrapping(wrapping, cli, data_root, monkeypatch):
    weights, attacked = PlainAKOrN(4, 4, 1, 2, shared_rotation=False).state_dict(), []
    torch.save(WRAPPINGS[wrapping](weights), "model.pth")
    monkeypatch.setattr(AKOrNClassifier, "on_validation_start", lambda model: attacked.append(model.network))
    network = ["--model.network.oscillator_dim", 4, "--model.network.steps", 1]
    folder = cli("validate", "--weights", "model.pth", *network, "--data", "CIFAR10", "--data.root", data_root, *QUICK)
    expected, model = AKOrN.from_reference(weights, 4, 1), record_of(folder)["model"]
    if wrapping == "slow encoder":
        expected.head = attacked[0].head
    assert digest(attacked[0].cpu()) == digest(expected)
    assert (model["checkpoint"], bool(model["weights_in_use"])) == ("model.pth", "ema" in wrapping)
    assert ("has learned no classes" in cli.output) == (wrapping == "slow encoder")


def test_fine_tuning_starts_from_the_authors_slow_encoder_and_resumes_without_it(fit, cli):
    weights = PlainAKOrN(2, layers=1).state_dict()
    torch.save(WRAPPINGS["slow encoder"](weights), "slow.pth")
    run = fit("opl/finetune-cifar100", "-c", "opl/ema", "--weights=slow.pth", "--model.learning_rate", 0)
    Path("slow.pth").unlink()
    resumed = cli("fit", "-c", run / "config.yaml", "--ckpt_path", run / "last.ckpt", "--trainer.max_epochs", 2)
    network = neurobust.load(resumed / "last.ckpt").network
    assert_close((network.stem.weight, network.head.out_features), (weights["conv0.weight"], 100))


def test_a_users_own_module_is_validated_from_a_bare_file(cli, digits, cnn, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_cnn.py").write_text(
        "from torch import nn\n"
        "from neurobust.networks import CNN\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, hidden: int = 3):\n"
        "        super().__init__(CNN(hidden=[hidden]))\n"
    )
    torch.save({"state_dict": prefixed("module.0.", cnn.state_dict())}, "net.pt")
    images, labels = digits.test[:50]
    np.savez("own.npz", test_x=images, test_y=labels)
    words = ["validate", "--weights", "net.pt", "--data", "Npz", "--data.root", "own.npz", "--robustness.attacks", "{}"]
    assert "--model.network my_nets.Net" in cli.fails(*words)
    words += ["--model.network", "own_cnn.Net"]
    assert "net.pt does not fit this model" in cli.fails(*words)
    assert "Use one of them" in cli.fails(*words, "--ckpt_path", FORMAT_1 / "cnn.ckpt")
    clean = record_of(cli(*words, "--model.network.hidden", 32))["accuracy"]["expected"]["clean"]["value"]
    assert clean == pytest.approx((cnn(images).argmax(1) == labels).double().mean().item())


def test_a_wrappers_prefix_stays_where_the_network_has_it_too():
    network = nn.ModuleDict({"module": nn.Linear(1, 1)})
    for prefix in ("", "module.", "_orig_mod.module.", "model._orig_mod."):
        weights = {name: torch.rand_like(value) for name, value in network.state_dict().items()}
        StateDict.read(prefixed(prefix, weights)).load_into(network)
        assert_close(network.state_dict(), weights)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (FORMAT_1 / "cnn.ckpt", "is a neurobust checkpoint"),
        ({"epoch": 3}, "holds no state dict"),
        ({"conv0.weight": torch.ones(2, 3, 3, 3)}, "not a whole AKOrN"),
    ],
)
def test_a_file_that_holds_something_else_is_named(source, message):
    with pytest.raises(InputError, match=message):
        AKOrN.from_reference(source)
