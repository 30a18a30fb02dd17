"""A replayed pass against a twin that launches every kernel. A CPU gets an imitation of CUDA graphs."""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import neurobust
from neurobust.data import MNIST
from neurobust.runtime.devices import repeatable_cudnn
from opl import AKOrN, AKOrNClassifier
from opl.fast import pixelwise, recording, replaying

PASSES = 5


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.data.copy_(new)


@contextmanager
def taping():
    with Tape() as tape:
        yield tape.replay


@pytest.fixture
def twins(device, monkeypatch):
    """Makes a network that is replayed from its second pass of a kind on, and its twin."""
    if torch._C._len_torch_dispatch_stack():
        pytest.skip("a simulated GPU has no graphs")
    monkeypatch.setattr(replaying, "_WORTH_RECORDING", 1)
    if device.type == "cpu":
        record = recording.Recording._record

        def without_effects(self, call, buffers, capture):  # a real capture runs nothing
            before = [each.clone() for each in buffers.values()]
            record(self, call, buffers, capture)
            for each, old in zip(buffers.values(), before, strict=True):
                each.data.copy_(old)

        monkeypatch.setattr(recording.Recording, "_record", without_effects)
        monkeypatch.setattr(recording, "_capturing", lambda _: nullcontext(taping))
        monkeypatch.setattr(replaying, "replayed_devices", {"cpu"})
        monkeypatch.setattr(replaying, "_memory_of", lambda _: 2**30)

    def make(channels=4, **settings):
        net = AKOrN(channels, **settings).to(device)
        twin = copy.deepcopy(net)
        twin.features = twin._pass
        return net, twin

    with repeatable_cudnn():
        yield make


def recordings(net):
    return list(replaying._shelves[net].recordings) if net in replaying._shelves else []


def assert_same(nets, work, shape=(3, 3, 6, 6), passes=PASSES):
    """Each of several passes gives the twins the same bits, and leaves the generator in the same state."""
    results = []
    for net in nets:
        torch.manual_seed(1)
        results.append([work(net, torch.rand(shape, device=net.head.weight.device)) for _ in range(passes)])
    assert_close(*results, rtol=0, atol=0)


def attack(net, images):
    return (logits := net(images.requires_grad_())), torch.autograd.grad(logits[:, 0].sum(), images)


def descend(net, loss):
    loss.backward()
    with torch.no_grad():
        for weight in (each for each in net.parameters() if each.grad is not None):
            weight.sub_(weight.grad.sign(), alpha=0.01)  # gradients go on adding up
    return copy.deepcopy(net.state_dict())


@pytest.mark.parametrize("settings", [{}, {"gradient_steps": 1, "coupling_gain": 2, "drive_gain": 3}])
def test_training_on_two_views_takes_the_same_steps(twins, settings):
    nets = twins(**settings)
    assert_same(nets, lambda net, images: descend(net, (net(images) * net(images.flip(3))).sum()))
    assert len(recordings(nets[0])) == 2


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("settings", [{}, {"draws": 2}, {"deterministic": True}])
def test_an_attack_gets_the_same_gradients(twins, settings, frozen):
    nets = [net.eval().requires_grad_(not frozen) for net in twins(**settings)]
    assert_same(nets, attack)
    assert len(recordings(nets[0])) == settings.get("draws", 1)


def test_so_do_the_weights_beside_the_images_and_a_second_backward_pass(twins):
    def work(net, images):
        logits, inputs = net(images.requires_grad_()), [images, net.stem.weight]
        return [torch.autograd.grad(logits[:, each].sum(), inputs[: each + 1], retain_graph=True) for each in (0, 1)]

    assert_same(nets := twins(), work)
    assert recordings(nets[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_scoring_gives_the_same_logits(twins, mode):
    nets = [net.eval() for net in twins()]
    with mode():
        assert_same(nets, lambda net, images: net(images))
        assert_same(twins(), lambda net, images: net(images))
    assert recordings(nets[0])


def test_a_network_with_only_its_head_to_train(twins):
    nets = twins()
    for net in nets:
        net.requires_grad_(False).head.requires_grad_()
    assert_same(nets, lambda net, images: descend(net, net(images).sum()))


CHANGES = {
    "mode": lambda net: net.train(),
    "gradient": lambda net: setattr(net, "_attack_steps", 1),
    "steps": lambda net: setattr(net.oscillators[1], "steps", 2),
    "weights in place": lambda net: net.stem.weight.data.mul_(2),
    "new weights": lambda net: setattr(net.stem.weight, "data", 2 * net.stem.weight.data),
    "hook": lambda net: net.stem.register_forward_hook(lambda _, __, drive: float(drive.detach().max()) * drive),
    "module": lambda net: net.readouts[0].output.__setitem__(1, nn.Tanh()),
    "mean of batches": lambda net: setattr(net.train().readouts[0].output[0], "momentum", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_recording_takes_effect(twins, change):
    assert_same(nets := [net.eval() for net in twins()], attack)
    for net in nets:
        CHANGES[change](net)
    assert_same(nets, attack)


def test_activation_checkpointing_still_works(twins):
    assert_same(twins(), lambda net, images: descend(net, checkpoint(net, images, use_reentrant=False).sum()))


def test_a_weight_that_changed_before_the_backward_pass_is_refused(twins, device):
    net, images = twins()[0], torch.rand(3, 3, 6, 6, device=device)
    loss = [net(images).sum() for _ in range(2)][-1]
    with torch.no_grad():
        net.stem.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_recordings_keep_within_their_share_of_the_memory(twins, monkeypatch):
    monkeypatch.setattr(replaying, "_memory_of", lambda _: replaying._BYTES * 4 * 4 * 36 / replaying._SHARE + 1)
    nets = [net.eval() for net in twins()]
    for batch in (2, 3, 4, 5):
        assert_same(nets, attack, (batch, 3, 6, 6), 3)
    assert [len(each._images) for each in recordings(nets[0])] == [3, 4]


def test_a_recording_that_runs_out_of_memory_changes_nothing(twins, monkeypatch):
    nets, record = twins(), recording.Recording._record

    def failing(self, call, buffers, capture):
        record(self, call, buffers, capture)
        if capture is not recording._run_as_usual:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(recording.Recording, "_record", failing)
    assert_same(nets, lambda net, images: descend(net, net(images).sum()))
    assert not recordings(nets[0])


@pytest.mark.parametrize("ending", ["moved", "deleted"])
def test_recordings_end_with_the_networks_stay_on_the_device(twins, ending, device):
    net, images = twins()[0], torch.rand(3, 3, 6, 6, device=device)
    results = [attack(net.eval(), images) for _ in range(2)]
    kept = weakref.ref(recordings(net)[0])
    net = net.cpu() if ending == "moved" else None
    gc.collect()
    assert results and kept() is None


@pytest.mark.parametrize("mixed", [False, True])
def test_compiled_kernels_and_planes_are_replayed_too(twins, mixed, device):
    if device.type == "cpu":
        pytest.skip("needs CUDA")

    def work(net, images):
        with torch.autocast("cuda", torch.bfloat16, mixed):
            loss = net(images).square().mean()
        return descend(net, loss)

    assert_same(nets := twins(64), work, (256, 3, 32, 32))
    assert recordings(nets[0]) and "cuda" in pixelwise.compiled_devices


@pytest.mark.parametrize("suite", ["pgd", "audit"])
def test_an_evaluation_replays_and_reports_the_same(twins, suite, device, monkeypatch):
    net, images, made = twins()[0].eval(), torch.rand(6, 3, 6, 6, device=device), []
    monkeypatch.setattr(replaying, "Recording", lambda *given: made.append(0) or recording.Recording(*given))
    labels, settings = net(images).argmax(1), {"eps": 0.002, "effort": 0.05, "draws": 2, "progress": False}
    replayed = neurobust.evaluate(net, images, labels, suite, **settings)
    monkeypatch.setattr(replaying, "replayed_devices", set())
    launched = neurobust.evaluate(net, images, labels, suite, **settings)
    assert made and torch.equal(replayed.adversarial, launched.adversarial)
    assert (replayed.robust_accuracy, replayed.warnings) == (launched.robust_accuracy, launched.warnings)


def test_a_fit_replays_and_ends_with_the_same_weights(twins, device, trainer, data_root):
    nets, seen = twins(in_channels=1), []
    watch = LambdaCallback(on_train_batch_end=lambda _, model, *__: seen.append(len(recordings(model.network))))
    for net in nets:
        torch.manual_seed(1)
        runner = trainer(accelerator=device.type, devices=1, max_steps=3, limit_val_batches=0, callbacks=[watch])
        runner.fit(AKOrNClassifier(net), MNIST(data_root, batch_size=2))
    assert seen == [0, 1, 1, 0, 0, 0]
    assert_close(*(net.state_dict() for net in nets), rtol=0, atol=0)
