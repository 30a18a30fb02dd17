import pytest
import torch
from lightning.pytorch import Trainer
from torch.testing import assert_close

import neurobust
from neurobust.assets import MNIST_SAMPLE
from neurobust.data import Npz
from pcdefense import PCnet, PCnetPurifier, dynamics


def small(**settings):
    net = PCnet((2, 3, 4), 3, (7, 5), **settings).double()
    for bias in net.bias:
        bias.data.normal_(std=0.1)
    return net, torch.rand(4, 2, 3, 4, dtype=torch.float64)


def by_the_equations(net, pixels, phases, label=None):
    """Equations 3 and 4 on the whole image, one node at a time."""
    m, w, b = net.prediction, net.correction, net.bias
    v = [pixels, *(torch.zeros(len(pixels), each.shape[1], dtype=pixels.dtype) for each in m)]
    v[-1] = v[-1] if label is None else label
    e = [torch.zeros_like(each) for each in v[:-1]]
    for count, h, free in phases:
        for _ in range(count):
            e = [e[i] + h * (v[i] - v[i + 1].tanh() @ m[i].T - b[i] - e[i]) for i in range(len(e))]
            down = [*e, 0]
            up = [0, *(e[i] @ w[i].T / v[i + 1].cosh() ** 2 for i in range(len(e)))]
            v = [v[i] + h * (up[i] - down[i]) if i in free else v[i] for i in range(len(v))]
    return v, e


@pytest.mark.parametrize("centre", [False, True])
def test_the_reduced_solver_gives_the_dynamics_of_the_whole_image(centre):
    net, images = small(centre=centre, clamp_time=4.0, release_time=1.0)
    phases = [(10, 0.4, {1, 2, 3}), (3, 1 / 3, {0, 1, 2, 3})]
    pixels = (2 * images - 1 if centre else images).flatten(1)
    assert_close(net(images), by_the_equations(net, pixels, phases[:1])[0][-1])
    released = by_the_equations(net, pixels, phases)[0][0].view_as(images)
    assert_close(net.purify(images), ((released + 1) / 2 if centre else released).clamp(0, 1))


def test_the_local_rule_is_equations_5_to_7():
    net, images = small()
    labels = torch.tensor([0, 1, 2, 0])
    energy = net.set_local_gradients(images, labels)
    v, e = by_the_equations(net, images.flatten(1), [(50, 0.2, {1, 2})], torch.eye(3).double()[labels])
    assert_close(energy, sum(each.square().sum(1) for each in e) / 2)
    for i in range(3):
        outer = (e[i][:, :, None] * v[i + 1].tanh()[:, None]).mean(0)
        assert_close(
            [-part[i].grad for part in (net.prediction, net.correction, net.bias)], [outer, outer.T, e[i].mean(0)]
        )


def test_purification_has_a_true_gradient():
    net, images = small(clamp_time=2.0, release_time=1.0)
    assert torch.autograd.gradcheck(net.purify, (0.25 + images[:1] / 2).requires_grad_())


def test_the_step_follows_the_weights_and_stays_stable():
    net, images = small()
    net.purify(images)
    for weight in (*net.prediction, *net.correction):
        weight.data *= 8
    assert dynamics.stiffness(net.chain) > 100
    assert net(images).abs().max() < 10


def test_a_pcnet_learns_real_digits_and_leaves_its_classifier_alone(cnn, digits, tmp_path):
    before = {name: value.clone() for name, value in cnn.state_dict().items()}
    purifier = PCnetPurifier(cnn)
    trainer = Trainer(max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(purifier, Npz(MNIST_SAMPLE, batch_size=64, held_out=0))
    trainer.save_checkpoint(tmp_path / "pc.ckpt")
    loaded, (images, labels) = neurobust.load(tmp_path / "pc.ckpt"), digits.test[:]
    assert_close(loaded.classifier.state_dict(), before, rtol=0, atol=0)
    assert_close(loaded.network.correction[0], loaded.network.prediction[0].T, rtol=0, atol=0)
    assert (loaded.network(images).argmax(1) == labels).float().mean() > 0.65
    assert (loaded(images).argmax(1) == labels).float().mean() > 0.88
    assert_close(loaded(images), cnn(loaded.purify(images)))
