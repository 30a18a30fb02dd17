"""Models as people write them. Each decides as one linear model does, whose robust accuracy has a closed form."""

import copy
import itertools
import random
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import neurobust
from neurobust import InputError, evaluate
from neurobust.attacks import FGSM, PGD, AutoAttack, CarliniWagner, Square, Target
from neurobust.attacks.mean_softmax import MeanSoftmax
from neurobust.callbacks import Robustness
from tests.miniature import SIMULATED, Linear

EPS = 0.01


@pytest.fixture(scope="module")
def toy():
    torch.manual_seed(0)
    net = Linear(4).eval()
    images, labels = net.problem(60)
    return net, images, labels, (net.best_margin(images, labels, "linf", EPS) < 0).float().mean().item()


class Wrapped(nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = copy.deepcopy(net), function

    def forward(self, images):
        return self.function(self.net, images)


@dataclass
class Output:
    logits: torch.Tensor


def nudged_by_sgd(net, x):
    with torch.enable_grad():
        x = nn.Parameter(x.detach().clone())
        net(x).square().sum().backward()
        torch.optim.SGD([x], 1e-7).step()
    return net(x.detach())


def without_cudnn(net, x):
    with torch.backends.cudnn.flags(enabled=False):
        return net(x)


# These give logits, so they can be stacked.
WRAPPERS = {
    "scaled": lambda net, x: 300 * net(x),
    "shifted": lambda net, x: net(x) - 50,
    "twice flipped": lambda net, x: net(x.flip(3).flip(3)),
    "detached": lambda net, x: net(x.detach()),
    "no_grad": torch.no_grad()(lambda net, x: net(x)),
    "inference mode": lambda net, x: torch.inference_mode()(net)(x).clone(),
    "numpy": lambda net, x: net(torch.as_tensor(np.abs(x.numpy()))),
    "logits in numpy": lambda net, x: torch.from_numpy(net(x).detach().numpy().copy()),
    "rounded": lambda net, x: net((x * 2**16).round() / 2**16),
    "nan slope": lambda net, x: net(x + 0 * (x - x).sqrt()),
    "in place": lambda net, x: net(x.clone().mul_(2).div_(2)),
    "log softmax": lambda net, x: net(x).log_softmax(1),
    "cudnn flags": without_cudnn,
}
OUTERMOST = {
    "features first": lambda net, x: (x.flatten(1), net(x)),
    "a narrow latent": lambda net, x: (net(x), x[:, 0, 0, :2]),
    "a list with a loss": lambda net, x: [x.sum(), net(x)],
    "a dict": lambda net, x: OrderedDict(hidden=x, out=net(x)),
    "an attribute": lambda net, x: Output(net(x)),
    "trailing ones": lambda net, x: net(x)[..., None, None],
    "squeezed": lambda net, x: net(x).squeeze(),
    "a masked class": lambda net, x: F.pad(net(x), (0, 1), value=-torch.inf),
    "softmax": lambda net, x: (3000 * net(x)).softmax(1),
    "a mean of softmaxes": lambda net, x: (net(x).softmax(1) + net(x).softmax(1)) / 2,
    "one-hot": lambda net, x: F.one_hot(net(x).argmax(1), 4).float(),
    "checkpointed": lambda net, x: checkpoint(net, x, use_reentrant=True),
    "optimising": nudged_by_sgd,
    "torch.func": lambda net, x: net(x + 1e-9 * torch.func.grad(lambda x: net(x.relu()).square().sum())(x)),
}


def lazy(net):
    layer = nn.LazyLinear(4, bias=False)
    layer.load_state_dict(net.linear.state_dict())
    return Wrapped(layer, lambda net, x: net(x.flatten(1) - 0.5))


def sparse(net):
    model = Wrapped(nn.Module(), lambda net, x: torch.sparse.mm(net.weight, (x.flatten(1) - 0.5).T).T)
    model.net.register_buffer("weight", net.linear.weight.detach().to_sparse())
    return model


FORMS = {
    **{name: lambda net, each=each: Wrapped(net, each) for name, each in (WRAPPERS | OUTERMOST).items()},
    "a function": lambda net: lambda x: net(x),
    "float64": lambda net: copy.deepcopy(net).double(),
    "casts to float64": lambda net: Wrapped(net, lambda net, x: net(x.double())).double(),
    "frozen": lambda net: torch.jit._freeze.freeze(torch.jit._trace.trace(net, torch.rand(2, 1, 6, 6))),
    "exported": lambda net: torch.export.export(
        net, (torch.rand(3, 1, 6, 6),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    ).module(),
    "lazy": lazy,
    "sparse": sparse,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_the_audit_reaches_the_closed_form(form, toy):
    if form == "frozen" and SIMULATED:
        pytest.skip("TorchScript cannot freeze a model on a simulated GPU")
    net, images, labels, exact = toy
    assert evaluate(FORMS[form](net), images, labels, eps=EPS, effort=0.1).robust_accuracy == pytest.approx(exact)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(WRAPPERS)), min_size=2, max_size=4), st.sampled_from(["a dict", "softmax"]))
def test_no_stack_of_wrappers_raises_the_audit(toy, names, last):
    net, images, labels, exact = toy
    for function in (*map(WRAPPERS.get, names), OUTERMOST[last]):
        net = Wrapped(net, function)
    assert evaluate(net, images, labels, eps=EPS, effort=0.1).robust_accuracy == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    "squash", [lambda z: z, torch.sigmoid, lambda z: z.squeeze(1).sigmoid(), lambda z: 1 / (1 + (-z / 9).exp())]
)
def test_one_score_means_two_classes(squash):
    net = Linear()
    model, (images, labels) = Wrapped(net, lambda net, x: squash(500 * net(x).diff(dim=1))), net.problem(40)
    exact = (net.best_margin(images, labels, "linf", EPS) < 0).float().mean().item()
    assert evaluate(model, images, labels, "pgd", eps=EPS).robust_accuracy == pytest.approx(exact)


def test_carlini_wagner_sees_through_probabilities(toy):
    model = Wrapped(toy[0], OUTERMOST["softmax"])
    assert evaluate(model, *toy[1:3], {"cw": CarliniWagner(30, searches=1)}, "l2", 3).robust_accuracy == 0


@pytest.mark.parametrize("form", [torch.Tensor.double, lambda y: y[:, None].numpy(), lambda y: F.one_hot(y).float()])
def test_labels_in_other_forms(form, toy):
    assert evaluate(toy[0], toy[1], form(toy[2]), {}).clean_accuracy == 1


def test_wrong_labels_are_named(toy):
    net, images, labels, _ = toy
    assert [each.kind for each in evaluate(net, images, (labels + 1) % 4, {}).findings] == ["chance accuracy"]
    with pytest.raises(InputError, match="count from 0"):
        evaluate(net, images, labels + 1)


@pytest.mark.parametrize(
    "coin", [random.random, np.random.rand, lambda: torch.rand(()), np.random.default_rng(0).random]
)
@pytest.mark.parametrize("chance", [0.5, 0.02])
def test_one_coin_for_a_whole_call_is_seen_however_rare(coin, chance, toy):
    model = Wrapped(toy[0], lambda net, x: -net(x) if coin() < chance else net(x))
    report = evaluate(model, *toy[1:3], {}, draws=60)
    assert report.record["model"]["random"] or (chance < 0.1 and "Generator" in str(coin))
    assert report.clean_accuracy == pytest.approx(1 - chance, abs=0.08 if chance > 0.1 else 0.025)


def test_each_draw_of_a_gradient_is_a_call_of_its_own_if_the_model_draws_once_for_a_call(toy):
    target = Target.of(Wrapped(toy[0], lambda net, x: net(x) * torch.rand(1)), toy[1], 128)
    assert target.gradient(toy[1][:2], lambda logits, index: logits[:, 0], 20)[0][:, 0, 0].unique().numel() == 20


def test_dropout_that_is_left_on_stays_on_and_any_other_is_off(toy, trainer):
    net, images, labels, _ = toy
    model = nn.Sequential(nn.Dropout(0.3), copy.deepcopy(net))
    assert evaluate(model, images, labels, {}).clean_accuracy == 1
    model.eval()[0].train()
    callback, loader = Robustness({}), DataLoader(TensorDataset(images, labels), 30)
    trainer(callbacks=[callback]).validate(neurobust.Classifier(model), loader, verbose=False)
    assert max(callback.report.clean_accuracy, evaluate(model, images, labels, {}).clean_accuracy) < 0.7


def test_each_image_is_scored_in_one_fixed_batch_if_that_matters(toy):
    model = Wrapped(toy[0], lambda net, x: net(x - 3 * x.mean(0) + 1.5))
    tiny, usual = (evaluate(model, *toy[1:3], eps=eps, effort=0.1, batch_size=20) for eps in (1e-6, EPS))
    assert tiny.robust_accuracy == tiny.clean_accuracy and "batch" in [each.kind for each in tiny.findings]
    rescored = torch.cat([model(batch) for batch in usual.adversarial.split(20)]).argmax(1) == toy[2]
    assert usual.robust_accuracy == pytest.approx(rescored.float().mean().item()) and rescored.sum() < 0.8 * 60


def test_a_model_that_remembers_starts_each_call_as_it_was_given(toy):
    def adapting(net, x):
        logits = net(x) + 0.01 * len(net.past) * torch.arange(4)
        net.past.append(len(x))
        net.linear.weight.data *= 0.9
        return logits

    model = Wrapped(toy[0], adapting)
    model.net.past = []
    report = evaluate(model, *toy[1:3], eps=EPS, effort=0.1)
    assert (report.robust_accuracy, [each.kind for each in report.findings]) == (pytest.approx(toy[3]), ["memory"])
    assert model.net.past == [] and torch.equal(model.net.linear.weight, toy[0].linear.weight)


def test_a_model_whose_answers_drift_out_of_sight_is_refused(toy):
    calls = itertools.count()
    with pytest.raises(InputError, match="earlier calls"):
        evaluate(Wrapped(toy[0], lambda net, x: net(x) + 0.01 * next(calls) * torch.arange(4)), *toy[1:3])


def test_running_out_of_memory_halves_the_batch(toy):
    def small(net, x):
        if len(x) > 20:
            raise torch.OutOfMemoryError
        return net(x)

    assert evaluate(Wrapped(toy[0], small), *toy[1:3], eps=EPS, effort=0.1).robust_accuracy == pytest.approx(toy[3])


def test_an_adapter_keeps_one_batch_of_a_random_models_draws_in_memory():
    net, images = Linear(3, noise=0.1), torch.rand(6, 1, 6, 6, requires_grad=True)
    alive, target = [], Target.of(net.requires_grad_(False), images.detach(), 8)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: alive.append(len(each)) or each, lambda each: each):
        scores = MeanSoftmax(target, 400, images.device)(images)
    assert 36 not in alive  # no pass through the model has kept its weight for a backward pass
    exact = torch.autograd.grad(
        Linear.forward(net, images.repeat(400, 1, 1, 1)).softmax(1).view(400, 6, 3).mean(0).log()[:, 0].sum(), images
    )
    torch.testing.assert_close(torch.autograd.grad(scores[:, 0].sum(), images), exact, atol=3e-3, rtol=0)


def test_autoattack_takes_oblong_images_in_l2():
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(24 * 32, 2)), torch.rand(1, 1, 24, 32)
    assert evaluate(net, images, net(images).argmax(1), {"it": AutoAttack()}, "l2", 1e-5).robust_accuracy == 1


def test_the_audit_of_a_random_model_is_unbiased_never_rises_and_saves_draws():
    net = Linear(noise=0.02)
    images, labels = net.problem(1500)
    report = evaluate(net, images, labels, eps=0.02, effort=0.1)
    truth = torch.special.ndtr(-net.best_margin(report.adversarial, labels, "linf", 0) / (0.02 * 2**0.5)).mean()
    best = torch.special.ndtr(-net.best_margin(images, labels, "linf", 0.02) / (0.02 * 2**0.5)).mean()
    assert report.robust_accuracy == pytest.approx(truth.item(), abs=0.008) and truth < best + 0.015
    rows = [row["accuracy"]["value"] for row in report.record["attacks"]]
    assert rows == sorted(rows, reverse=True) and rows[-1] == report.robust_accuracy
    broken = evaluate(net, images, labels, "quick", eps=0.3).record["cost"]["forward"]
    assert broken < evaluate(net, images, labels, {"it": PGD(1, 1)}, eps=0.3).record["cost"]["forward"]


def test_checkpointing_does_not_change_the_annealed_attack(cnn, digits):
    saving = Wrapped(cnn, lambda net, x: checkpoint(net, x, use_reentrant=False))
    plain, checkpointed = (evaluate(model, *digits.test[:16], "quick", eps=0.1) for model in (cnn, saving))
    assert "annealing" in checkpointed.record["attacks"][0]["name"]
    assert torch.equal(plain.adversarial, checkpointed.adversarial)


def test_noise_on_the_weights_is_a_shared_draw_whatever_its_shape():
    model = Wrapped(Linear(10), lambda net, x: F.linear(x.flatten(1), net.linear.weight + torch.randn(10, 36)))
    assert Target.of(model, torch.rand(8, 1, 6, 6), 8).habits.shared_draws
    assert not Target.of(Linear(10, noise=1), torch.rand(8, 1, 6, 6), 8).habits.shared_draws


def test_a_random_model_on_batch_statistics_meets_only_whole_companies(toy):
    model, sizes = Wrapped(toy[0], lambda net, x: net(x - x.mean(0) + 0.5 + 1e-6 * torch.randn_like(x))), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    evaluate(model, toy[1][:12], toy[2][:12], "quick", eps=EPS, batch_size=16)
    assert set(sizes[sizes.index(12) :]) <= {12, 8}  # the report's digest of the model takes 8


def test_a_batch_size_of_one_is_kept(toy):
    model = Wrapped(toy[0], lambda net, x: net(x.view(1, 1, 6, 6)))
    assert evaluate(model, toy[1][:3], toy[2][:3], eps=0.3, effort=0.1, batch_size=1).robust_accuracy == 0


def test_a_network_behind_two_functions_is_left_as_it_was(toy):
    net = nn.Sequential(nn.BatchNorm2d(1), copy.deepcopy(toy[0]))

    def inner(x):
        return net(x)

    evaluate(lambda x: inner(x), *toy[1:3], {})
    assert net[0].num_batches_tracked == 0


def test_logging_through_numpy_is_no_finding(toy):
    def logging(net, x):
        np.mean((logits := net(x)).detach().numpy()), logits.argmax(1).tolist()
        return logits

    assert not evaluate(Wrapped(toy[0], logging), *toy[1:3], eps=EPS, effort=0.1).findings


def test_lucky_draws_do_not_trade_a_random_models_best_candidates_for_a_weaker_attacks():
    net = Linear(noise=0.05)
    images, labels = net.problem(200)
    report = evaluate(net, images, labels, {"best": FGSM(), "weaker": Square(5)}, eps=0.02)
    found, best = (net.best_margin(x, labels, "linf", eps) for x, eps in ((report.adversarial, 0), (images, 0.02)))
    assert torch.isclose(found, best, atol=1e-3).double().mean() > 0.9
