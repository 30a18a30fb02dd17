import pytest
import torch
from lightning.pytorch import Trainer
from torch.testing import assert_close

import neurobust
from neurobust.assets import MNIST_SAMPLE
from neurobust.data import Npz
from pcdefense import PCnet, PCnetPurifier, dynamics
from tests.reference.pcnet import explicit_euler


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


@pytest.mark.parametrize("hidden", [(), (30,), (7, 5)])
def test_purification_and_the_top_layer_have_true_gradients(hidden, device):
    net = PCnet((2, 3, 4), 3, hidden, clamp_time=2.0, release_time=1.0).to(device, torch.float64)
    images = (0.25 + torch.rand(2, 2, 3, 4, dtype=torch.float64, device=device) / 2).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: (net.purify(x), net(x)), images, fast_mode=True)


@pytest.mark.parametrize("free_image", [False, True])
@pytest.mark.parametrize("free_label", [False, True])
def test_the_adjoint_is_exact_in_every_node(free_image, free_label):
    chain, phase = small()[0].chain, dynamics.Phase(3, 0.3, free_image, free_label)
    state = [torch.randn(nodes, 1, dtype=torch.float64, requires_grad=True) for nodes in (22, 19, 7)]
    assert torch.autograd.gradcheck(lambda *nodes: dynamics.run(chain, dynamics.State(*nodes, None), phase)[:2], state)


def test_the_solver_ends_where_explicit_euler_does():
    net, images = small()
    assert_close(net.purify(images), explicit_euler(net, images), rtol=0, atol=0.01)


def test_a_large_batch_gives_what_its_images_give_alone():
    net, images = small(clamp_time=2.0, release_time=1.0)
    assert_close(net.purify(images.repeat(200, 1, 1, 1))[:4], net.purify(images))


def test_a_trace_is_the_purification_step_by_step(device):
    net, images = (each.to(device) for each in small(clamp_time=8.0, release_time=8.0))
    times, path, energies = net.trace(images)
    (release,) = torch.where(times == 0)[0].tolist()
    assert [times[0].item(), times[-1].item(), release] == pytest.approx([-8, 8, 20])
    assert_close(path[release], images)
    assert_close(path[-1], net.purify(images))
    _, errors = by_the_equations(net.cpu(), images.cpu().flatten(1), [(20, 0.4, {1, 2, 3})])
    assert_close(energies[release].cpu(), sum(each.square().sum(1) for each in errors) / 2)
    assert (energies[-1] < energies[release] / 10).all()


def test_the_step_follows_the_weights_and_stays_stable():
    net, images = small()
    net.purify(images)
    for weight in (*net.prediction, *net.correction):
        weight.data *= 8
    assert net.chain.stiffness > 100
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


def test_second_derivatives_are_refused():
    images = torch.rand(2, 2, 3, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(PCnet((2, 3, 4), 3, (7, 5)).purify(images).sum(), images, create_graph=True)
