"""SimSiam, BYOL, repulsion, and the kNN probe."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch.testing import assert_close

from neurobust import Classifier, InputError
from neurobust.assets import MNIST_SAMPLE
from neurobust.callbacks import KNNProbe
from neurobust.data import MNIST, Npz
from neurobust.data.augmentation import Augmentation
from neurobust.evaluation.features import effective_rank, nearest_class, spread
from neurobust.networks import CNN, ResNet
from opl import AKOrNClassifier, BYOLPretrain, SimSiamPretrain, XPhiNetPretrain
from opl.byol import BYOL
from opl.simsiam import SimSiam, squared_cosines
from tests.miniature import tiny_akorn


def assert_same_loss(ours, theirs, net):
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    gradients = [torch.autograd.grad(loss, weights, materialize_grads=True) for loss in (ours.mean(), theirs)]
    assert_close((ours.mean(), gradients[0]), (theirs, gradients[1]))


def test_simsiams_loss_is_its_papers_algorithm_1():
    net, views = SimSiam(tiny_akorn(deterministic=True), 8).double(), torch.rand(2, 5, 1, 8, 8).double()
    z1, z2 = map(net.encoder, views)

    def distance(p, z):
        return -(F.normalize(p) * F.normalize(z.detach())).sum(1).mean()

    assert_same_loss(net(*views), distance(net.predictor(z1), z2) / 2 + distance(net.predictor(z2), z1) / 2, net)


def test_byols_loss_is_its_papers_equation_2_both_ways():
    net, views = BYOL(tiny_akorn(deterministic=True), 8, 4).double(), torch.rand(2, 5, 1, 8, 8).double()
    net.slow_encoder.projector[0].weight.normal_()

    def error(a, b):
        return (F.normalize(net.predictor(net.encoder(a))) - F.normalize(net.slow_encoder(b))).square().sum(1).mean()

    assert_same_loss(net(*views), error(*views) + error(*views.flip(0)), net)


@pytest.mark.parametrize("count", [2, 3, 8])
def test_the_corners_of_a_simplex_have_the_least_squared_cosines_wherever_it_lies(count):
    corners = 3 * torch.eye(count) + torch.randn(count)
    assert_close(squared_cosines(corners), torch.full((count,), 1 / (count - 1) ** 2))
    assert squared_cosines(torch.randn(count, count)).mean() >= 1 / (count - 1) ** 2 - 1e-6


def test_points_on_a_line_have_squared_cosines_of_one():
    assert_close(squared_cosines(torch.tensor([[-3.0], [1], [2]]) * torch.randn(5) + torch.randn(5)), torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("count", [1, 4])
def test_one_point_repels_nothing(count, dtype):
    points = torch.ones(count, 5, dtype=dtype, requires_grad=True)
    squared_cosines(points).sum().backward()
    assert not squared_cosines(points).any() and not points.grad.any()


def test_repulsion_adds_its_share_of_a_loop_over_pairs_to_xphinets_loss():
    settings, images = {"projection_dim": 8, "augmentation": Augmentation()}, torch.rand(4, 1, 8, 8).double()
    usual = XPhiNetPretrain(tiny_akorn(deterministic=True), **settings).double()
    ours = XPhiNetPretrain(tiny_akorn(deterministic=True), repulsion_ratio=3, **settings).double()
    ours.xphinet, z = usual.xphinet, usual.xphinet.encoder(images)
    pairs = torch.stack([F.cosine_similarity(a, b, 0) ** 2 for a, b in itertools.permutations(z - z.mean(0), 2)])
    assert "repulsion" not in usual.losses(images)
    assert_same_loss(ours.losses(images)["loss"], usual.losses(images)["loss"].mean() + 3 * pairs.mean(), ours)


def test_a_negative_repulsion_is_refused():
    with pytest.raises(InputError, match="repulsion_ratio"):
        XPhiNetPretrain(tiny_akorn(), repulsion_ratio=-1)


def test_byols_target_follows_with_a_momentum_that_rises_along_a_cosine(trainer, data_root):
    model = BYOLPretrain(tiny_akorn(), 4, 8, slow_momentum=0.5, learning_rate=0.1)
    expected = copy.deepcopy(model.byol.encoder.projector[0].weight.detach())

    class Follow(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, step):
            tau = 1 - 0.5 * (math.cos(math.pi * step / 4) + 1) / 2
            expected.copy_(tau * expected + (1 - tau) * module.byol.encoder.projector[0].weight.detach())

    trainer(callbacks=[Follow()]).fit(model, MNIST(data_root, batch_size=8))
    assert_close(model.byol.slow_encoder.projector[0].weight, expected)


def test_a_pretrained_resnet_cannot_start_an_akorn(trainer, data_root, tmp_path):
    runner = trainer(max_steps=1, limit_val_batches=0)
    runner.fit(SimSiamPretrain(ResNet(18, 1, in_channels=1), 8), MNIST(data_root, batch_size=8))
    runner.save_checkpoint(tmp_path / "resnet.ckpt")
    with pytest.raises(InputError, match="ResNet, not AKOrN"):
        AKOrNClassifier(tiny_akorn(), tmp_path / "resnet.ckpt").start_fresh()


@given(st.integers(1, 12), st.integers(0, 100))
def test_the_vote_is_that_of_a_loop_over_neighbours(neighbours, seed):
    torch.manual_seed(seed)
    queries, bank, labels = torch.randn(4, 3), torch.randn(9, 3), torch.randint(3, (9,))
    for query, ours in zip(queries, nearest_class(queries, bank, labels, neighbours), strict=True):
        votes = [0.0] * 3
        ranked = sorted(zip(F.cosine_similarity(query, bank).tolist(), labels.tolist(), strict=True), reverse=True)
        for cosine, label in ranked[:neighbours]:
            votes[label] += math.exp(10 * cosine)
        assert ours == votes.index(max(votes))


@pytest.mark.parametrize("axes", [1, 3, 20])
def test_points_on_k_axes_have_rank_k_and_full_spread(axes):
    points = F.pad(torch.cat([torch.eye(axes), -torch.eye(axes)]), (0, 10))
    assert (effective_rank(points), spread(points)) == pytest.approx((axes, 1))
    assert (effective_rank(torch.ones(5, axes)), spread(torch.ones(5, axes))) == (0, 0)


class Pixels(Classifier):
    def represent(self, images):
        return images.flatten(1), self.project(images.flatten(1))


@pytest.mark.parametrize(
    ("project", "collapsed"),
    [(lambda x: x, False), (lambda x: x + 100, True), (lambda x: (x.mean(1, True) - 0.13).expand(-1, 9), True)],
    ids=["healthy", "one point", "one line"],
)
def test_the_probe_scores_held_out_images_and_warns_once_of_a_collapse(project, collapsed, trainer, capsys):
    model, data = Pixels(CNN()), Npz(MNIST_SAMPLE, held_out=100)
    model.project = project
    runner = trainer(callbacks=[KNNProbe(500, neighbours=1)], max_epochs=2, limit_train_batches=1)
    runner.fit(model, data)
    (bank, labels), (queries, truth) = data.train_split[:500], data.held_out_split[:]
    right = labels[torch.cdist(F.normalize(queries.flatten(1)), F.normalize(bank.flatten(1))).argmin(1)] == truth
    assert runner.callback_metrics["val/knn_accuracy"] == pytest.approx(right.float().mean())
    assert capsys.readouterr().out.count("look collapsed") == collapsed


def test_the_probe_leaves_the_trained_weights_bit_for_bit_the_same(trainer, data_root):
    weights = []
    for callbacks in ([], [KNNProbe()]):
        torch.manual_seed(0)
        model = XPhiNetPretrain(tiny_akorn(), 8)
        trainer(max_epochs=2, limit_train_batches=1, callbacks=callbacks).fit(model, MNIST(data_root, batch_size=8))
        weights.append(model.state_dict())
    assert_close(*weights, rtol=0, atol=0)
