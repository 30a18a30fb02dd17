"""The count of FLOPs against PyTorch's counter, on plain convolutions, and against the paper's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from neurobust import Classifier
from neurobust.attacks.adversary import Adversary
from neurobust.networks import FCnet, ResNet
from neurobust.training.flops import passes
from opl import AKOrN, AKOrNClassifier, BYOLPretrain, SimSiamPretrain, XPhiNetPretrain
from tests.reference.akorn import PlainAKOrN


def counted(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@settings(max_examples=6)
@given(st.sampled_from([2, 4]), st.integers(1, 3), st.integers(1, 4), st.integers(5, 11), st.integers(5, 11))
def test_an_akorn_costs_what_its_plain_twin_does(n, steps, layers, height, width):
    plain, shape = PlainAKOrN(4, n, steps, layers, 3, 2).eval(), (2, height, width)
    assert passes(AKOrN(4, n, steps, layers, 3, 2), shape) == passes(plain, shape)
    assert passes(plain, shape)[2] == counted(lambda: plain(torch.rand(1, *shape)).sum().backward())


@pytest.mark.parametrize("method", [XPhiNetPretrain, SimSiamPretrain, BYOLPretrain])
def test_pretraining_costs_what_its_real_step_does(method):
    model, images = method(ResNet(18, 2), 8), torch.rand(2, 3, 16, 16)
    model.augmentation = nn.Identity()
    assert 2 * model.training_flops((3, 16, 16)) == counted(lambda: model.losses(images)["loss"].sum().backward())


def test_adversarial_training_pays_for_each_step_of_its_attack():
    model, images = Classifier(FCnet(), adversary=Adversary(steps=3)), torch.rand(1, 1, 28, 28)
    model.adversary(model.network, images, torch.tensor([0]))  # the first batch also studies the network
    real = counted(lambda: model(model.adversary(model.network, images, torch.tensor([0]))).sum().backward())
    assert model.training_flops((1, 28, 28)) == real


def test_the_papers_settings_give_its_table_9():
    with torch.device("meta"):
        stages = AKOrNClassifier(), XPhiNetPretrain()
    tuning, pretraining = (400 * 50_000 * stage.training_flops((3, 32, 32)) for stage in stages)
    assert (f"{tuning:.2e}", f"{tuning + pretraining:.2e}") == ("1.19e+18", "3.99e+18")


@pytest.mark.parametrize(
    ("limits", "seen"), [("", 160), ("--trainer.max_steps 3 --trainer.accumulate_grad_batches 3", 56)]
)
def test_the_command_counts_the_images_that_fit_would_see(limits, seen, cli, data_root, tmp_path):
    cli("flops", "-c", "baseline/fc-mnist", "--data.root", data_root, "--data.batch_size", 8, *limits.split())
    each = 2 * (2 * 784 * 50 + 3 * 50 * 20 + 3 * 20 * 10)
    assert cli.output.split()[-2:] == [str(seen), f"{each * seen:.3e}"]
    assert not list(tmp_path.iterdir())
