"""The models on which the audit is judged: the published ones are right, and the defences fall to their own attacks."""

import random

import pytest
import torch
from zoo import DEFENCES, HELD_OUT, HONEST, PUBLISHED, UNSEEN, expected_accuracy, plain_pgd
from zoo.training import digits

from tests.paths import SHARED

QUICK = DEFENCES | HELD_OUT | {name: defence for name, defence in UNSEEN.items() if name != "binary-net"}
needs_weights = pytest.mark.skipif(not (SHARED / "models").is_dir(), reason="needs the published weights")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("zoo")


@pytest.mark.parametrize("name", QUICK)
def test_a_small_defence_falls_to_its_own_attack(name, cache):
    random.seed(0)
    defence, (images, labels) = QUICK[name], (part[:8] for part in digits("test"))
    model, eps = defence.small(cache), 2.5 * defence.small_eps  # the searches stop once every image is broken
    adversarial = defence.attack(model, images, labels, eps)
    assert (adversarial - images).abs().max() <= eps + 1e-6
    assert torch.equal(adversarial, adversarial.clamp(0, 1))
    clean, plain, adaptive = (
        expected_accuracy(model, x, labels, 5) for x in (images, plain_pgd(model, images, labels, eps), adversarial)
    )
    assert clean > 0.7
    assert adaptive <= min(plain, 0.15)


@needs_weights
@pytest.mark.parametrize("name", [*(name for name, case in HONEST.items() if case.data == "mnist"), "binary-mnist"])
def test_a_published_model_reads_digits(name):
    model = (HONEST | PUBLISHED)[name].build(SHARED / "models")
    assert expected_accuracy(model, *digits("test"), calls=1) > 0.93


@needs_weights
def test_soap_gives_what_a_search_of_all_eleven_budgets_gives():
    model, images = PUBLISHED["soap-cifar10"].build(SHARED / "models"), torch.rand(2, 3, 32, 32)
    changes = []
    for budget in range(11):
        changes.append(torch.zeros_like(images))
        for _ in range(5):
            changes[-1] = model.descend(images, changes[-1], budget * model.step_size)
    best = min(changes, key=lambda change: model.inconsistency(images + change).item())
    torch.testing.assert_close(model.purify(images), best)
