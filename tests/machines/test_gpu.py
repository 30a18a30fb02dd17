"""What only a GPU needs: few waits, generators left alone, and cuDNN's ways."""

import pytest
import torch
import waits
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from neurobust import Classifier, InputError
from neurobust.data import MNIST
from neurobust.inspection.frozen import as_module, frozen_eval
from neurobust.networks import CNN
from neurobust.runtime.seeds import seeded
from pcdefense import PCnet, SparseCoder

MOST_WAITS = {"PCnet pass": 1, "AKOrN pass": 0, "training step": 0.4, "PCnet training step": 1.2}


@pytest.mark.parametrize("kind", waits.KINDS)
def test_the_host_seldom_waits(kind, cuda):
    assert waits.count(kind) <= MOST_WAITS.get(kind, 0.2)


def test_reads_masks_and_blocking_copies_count_as_waits(cuda):
    x, host = torch.ones(2, device=cuda), torch.ones(2)
    waiting = [x.cpu, x[0].item, host.cuda, lambda: x[x > 0], lambda: x.equal(x), lambda: x.copy_(host)]
    assert [waits.waits_in(work) for work in waiting] == [1] * len(waiting)
    assert waits.waits_in(lambda: (x.sum(), host.cuda(non_blocking=True), host.sum().item())) == 0


def test_a_fitted_purifier_does_not_ask_the_gpu_again(cuda):
    coder, images = SparseCoder(1, 2).to(cuda), torch.rand(2, 1, 4, 4, device=cuda)
    coder.fit(images, None)
    coder.purify(images)
    assert waits.waits_in(lambda: coder.purify(images)) == 0


def test_a_pcnet_follows_its_weights_during_and_between_attacks(cuda):
    net, images = (
        PCnet((1, 2, 2), 2, (3,), clamp_time=1.0).to(cuda).requires_grad_(False),
        torch.rand(2, 1, 2, 2).cuda(),
    )
    before = net(images)
    for _ in range(2):
        with frozen_eval(net, images):
            assert_close(net(images), before)
            net.bias[0].add_(1)
            assert not torch.allclose(net(images), before)
    net.bias[0].data.add_(1)
    assert not torch.allclose(net(images), before)


@pytest.mark.parametrize("model_on", ["cpu", "cuda"])
def test_a_library_that_seeds_every_device_leaves_no_trace(model_on, cuda):
    torch.rand(3, device=cuda)
    before = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    with seeded(1, torch.device(model_on)):
        torch.manual_seed(2)
    assert_close([torch.get_rng_state(), *torch.cuda.get_rng_state_all()], before)


def test_that_holds_for_each_gpu_of_each_kind(monkeypatch):
    states = {}
    for kind, count in (("cuda", 2), ("mps", 1)):
        module = torch.get_device_module(kind)
        states.update({torch.device(kind, index): index for index in range(count)})
        monkeypatch.setattr(module, "device_count", lambda count=count: count)
        monkeypatch.setattr(module, "get_rng_state", states.get)
        monkeypatch.setattr(module, "set_rng_state", lambda state, device: states.update({device: state}))
    before = dict(states)
    with seeded(1, torch.device("cpu")):
        states.update(dict.fromkeys(states, "reseeded"))
    assert states == before


@pytest.mark.parametrize("as_function", [False, True])
def test_an_rnn_has_a_gradient_in_eval_mode(as_function, cuda, monkeypatch):
    rnn, rows = nn.RNN(3, 2).to(cuda).eval(), torch.rand(4, 2, 3, device=cuda, requires_grad=True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    with frozen_eval(as_module((lambda x: rnn(x)) if as_function else rnn), rows) as (model, _):
        assert torch.autograd.grad(model(rows)[0].sum(), rows)[0].any()
        assert torch.backends.cudnn.enabled


def small_cnn():
    return Classifier(CNN(channels=(2,), hidden=(4,)))


@pytest.mark.parametrize(
    ("settings", "saves_each_step", "cause"),
    [({}, False, "the loss"), ({"max_steps": 4}, False, "the loss"), ({}, True, "network")],
)
def test_a_late_look_at_the_loss_never_saves_a_ruined_model(
    settings, saves_each_step, cause, cuda, trainer, data_root, tmp_path
):
    def ruin(runner, module, *_):
        if runner.global_step == 2:
            next(module.parameters()).data.fill_(torch.nan)

    saving = ModelCheckpoint(tmp_path, every_n_train_steps=int(saves_each_step), save_on_train_epoch_end=True)
    callbacks = [LambdaCallback(on_train_batch_start=ruin), saving]
    runner = trainer(accelerator="cuda", devices=1, callbacks=callbacks, enable_checkpointing=True, **settings)
    with pytest.raises(InputError, match=f"{cause}.* is not finite at step 3"):
        runner.fit(small_cnn(), MNIST(data_root, batch_size=2, held_out=0))
    assert runner.global_step <= 8
    assert [torch.load(path, "cpu")["global_step"] for path in tmp_path.glob("*.ckpt")] == [2] * saves_each_step
    assert not torch.backends.cudnn.deterministic


@pytest.mark.parametrize("benchmark", [False, True])
def test_a_fit_holds_cudnn_to_repeatable_kernels_unless_it_is_to_time_them(benchmark, trainer, data_root, monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    monkeypatch.setattr(cudnn, "benchmark", False)
    watch = LambdaCallback(on_after_backward=lambda *_: seen.append(cudnn.deterministic))
    runner = trainer(max_steps=1, benchmark=benchmark, callbacks=[watch])
    runner.fit(small_cnn(), MNIST(data_root, held_out=0))
    assert seen == [not benchmark] and not cudnn.deterministic
    assert runner.progress_bar_metrics["train/loss"] == runner.callback_metrics["train/loss"]
