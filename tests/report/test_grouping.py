"""Which runs a comparison averages, and which it leaves out."""

from argparse import Namespace

import pytest
import torch
from torch import nn

from neurobust import Report, evaluate
from neurobust.attacks import FGSM
from neurobust.evaluation import Subject, identity
from neurobust.report import Comparison
from tests.miniature import Linear

HOLDERS = {
    "attribute": lambda value: {"deviation": value},
    "config": lambda value: {"config": Namespace(deviation=value)},
    "dict": lambda value: {"config": {"deviation": value}},
    "private": lambda value: {"_deviation": value},
    "closure": lambda value: {},
}


def noisy(deviation=0.1, holder="attribute", weights=0, **more):
    class Noisy(nn.Module):
        def forward(self, images):
            return self.net(images + deviation * torch.randn_like(images))

    torch.manual_seed(weights)
    model = Noisy()
    model.net = Linear()
    vars(model).update(HOLDERS[holder](deviation), **more)
    return model


def run(model, name=None, training=None, **settings):
    torch.manual_seed(0)
    subject = Subject(name, training=training)
    return evaluate(model, *Linear().problem(10), {"FGSM": FGSM()}, draws=2, subject=subject, **settings)


def runs(*reports):
    return [len(each.runs) for model in Comparison(reports).models for each in model.experiments]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("name", "seed"), [(None, 0), ("mine", 0), ("mine", 1)])
def test_a_setting_that_the_weights_do_not_show_gets_a_row_of_its_own(holder, name, seed):
    reports = [run(noisy(0.1, holder), name), run(noisy(0.2, holder), name, seed=seed)]
    assert [row["runs"] for row in Comparison(reports).rows] == [1, 1]


def test_other_weights_are_seeds_only_if_their_attributes_are_the_same():
    first, second = (run(noisy(weights=k, seed=k, source=f"runs/{k}/last.ckpt"), "mine") for k in (0, 1))
    assert sorted(runs(first, second, run(noisy(0.2, weights=2), "mine"))) == [1, 2]


def test_a_repeat_counts_once_and_another_seed_of_the_attack_is_averaged():
    assert runs(run(noisy()), run(noisy()), run(noisy(), seed=1)) == [2]


def test_another_pool_is_another_experiment():
    assert runs(*(run(noisy(), unlabelled=torch.full((4, 1, 6, 6), grey)) for grey in (0.2, 0.8))) == [1, 1]


def test_another_release_or_another_figure_is_never_left_out():
    first = run(noisy())
    later, lower = (Report(first.typed.model_copy(deep=True)) for _ in range(2))
    later.typed.neurobust_version = "99"
    lower.typed.headline.robust.value = 0.001
    assert runs(first, later, lower) == [1, 1, 1]


@pytest.mark.parametrize(("data", "expected"), [("known", [2]), (None, [1, 1])])
def test_weights_from_unknown_training_sets_are_not_seeds(data, expected):
    assert runs(*(run(noisy(weights=k), training={"data": data}) for k in (0, 1))) == expected


def test_a_sparse_weight_has_the_digest_of_its_values():
    assert (
        identity.digest(torch.eye(3).to_sparse()) == identity.digest(torch.eye(3)) != identity.digest(torch.ones(3, 3))
    )
