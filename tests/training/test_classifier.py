"""Supervised training: the ResNet, the weight EMA, the adversary, the optimiser and the precision."""

import copy

import pytest
import torch
import torchvision
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close

import neurobust
from neurobust import Classifier, evaluate
from neurobust.assets import MNIST_SAMPLE
from neurobust.attacks import losses
from neurobust.attacks.adversary import Adversary
from neurobust.data import MNIST, Npz
from neurobust.networks import CNN, FCnet, ResNet
from neurobust.report import Comparison
from neurobust.runtime.settings import describe
from neurobust.training import method
from neurobust.training.optimizers import adam
from opl import AKOrNClassifier, XPhiNetPretrain
from pcdefense import PCnetPurifier
from tests.miniature import QUICK, Linear, on_host, tiny_akorn


def test_a_narrow_resnet_has_the_same_gradient_in_float32_as_in_float64():
    net, images = ResNet(18, 4).eval(), torch.rand(8, 3, 32, 32)
    single = torch.autograd.grad(net(images).sum(), net.parameters())
    double = torch.autograd.grad(net.double()(images.double()).sum(), net.parameters())
    assert_close(single, double, check_dtype=False, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("depth", [18, 50])
def test_the_resnet_is_torchvisions(depth):
    ours, theirs = ResNet(depth), torchvision.models.get_model(f"resnet{depth}", num_classes=10)
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    images = torch.rand(2, 3, 32, 32)
    assert_close(ours.eval()(images), theirs.eval()(2 * images - 1), rtol=1e-3, atol=1e-3)


def test_the_ema_weighs_each_step_by_its_age_also_across_a_resume(trainer, data_root, tmp_path):
    history = []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            history.append(copy.deepcopy(module.latest.state_dict()))

    for epochs, start in ((1, None), (2, tmp_path / "ema.ckpt")):
        model = AKOrNClassifier(tiny_akorn(), learning_rate=0.05, ema_decay=0.7)
        runner = trainer(max_epochs=epochs, callbacks=[Watch()])
        runner.fit(model, MNIST(data_root, batch_size=16), ckpt_path=start)
        runner.save_checkpoint(tmp_path / "ema.ckpt")
    shares = 0.7 ** torch.arange(3, -1, -1)
    for name, value in neurobust.load(tmp_path / "ema.ckpt").network.state_dict().items():
        mean = sum(share * past[name] for share, past in zip(shares / shares.sum(), history, strict=True))
        assert_close(value, mean if value.is_floating_point() else history[-1][name])
    assert all(weight.requires_grad for weight in model.network.parameters())


def test_the_average_is_what_is_attacked_unless_asked_and_the_report_says_which(fit, cli):
    plain = fit("baseline/fc-mnist", "--model.learning_rate", 0.1) / "last.ckpt"
    averaged = fit("baseline/fc-mnist", "--model.learning_rate", 0.1, "--model.ema_decay", 0.9) / "last.ckpt"
    images, model = torch.rand(3, 1, 28, 28), neurobust.load(averaged)
    assert torch.equal(neurobust.load(averaged, use_ema=False)(images), neurobust.load(plain)(images))
    assert torch.equal(model(images), model.network(images))
    assert not torch.equal(model(images), model.latest(images))
    assert torch.equal(PCnetPurifier(averaged).classifier(images), model(images))

    for words, text in (([], "EMA, decay 0.9"), (["--model.use_ema", "false"], "latest step, not the EMA")):
        folder = cli("validate", "--ckpt_path", averaged, *QUICK, *words)
        assert text in cli.output and text in (folder / "report.html").read_text(encoding="utf-8")
    assert {row["weights"] for row in Comparison.find(["runs"]).rows} == {"EMA, decay 0.9", text}
    assert "holds no average" in cli.fails("validate", "--ckpt_path", plain, "-c", "opl/ema")
    assert "use_ema" in cli.fails("validate", "--ckpt_path", averaged, "--model.ema_decay", "null")


@pytest.mark.parametrize(("norm", "steps"), [("linf", 8), ("l2", 60)])
def test_the_adversary_finds_the_best_attack_on_a_linear_model(norm, steps, device):
    net = Linear().to(device).train()
    images, labels = net.problem(20)
    attacked = Adversary(norm, 0.1, steps)(net, images, labels)
    assert_close(losses.margin(net(attacked), labels), net.best_margin(images, labels, norm, 0.1), rtol=0, atol=1e-4)
    assert net.training and net.linear.weight.requires_grad and net.linear.weight.grad is None


def test_adversarial_training_buys_robustness_on_real_digits(trainer, digits):
    robust = []
    for adversary in (None, Adversary(eps=0.1, steps=2, step_size=0.75)):
        model = Classifier(FCnet(hidden=[64]), learning_rate=5e-3, adversary=adversary)
        trainer(limit_val_batches=0).fit(model, Npz(MNIST_SAMPLE, batch_size=64))
        robust.append(evaluate(model, *digits.test[:200], "pgd", eps=0.1).robust_accuracy)
    assert robust[1] > robust[0] + 0.25


def test_a_resumed_fit_keeps_its_adversary_and_takes_a_change_to_it(fit, cli):
    first = fit("baseline/fc-mnist", "--model.adversary.eps", "4/255", "--model.adversary.steps", 1) / "last.ckpt"
    second = cli("fit", "--ckpt_path", first, "--trainer.max_epochs", 2, "--model.adversary.steps", 2)
    assert neurobust.load(second / "last.ckpt").adversary == Adversary(eps="4/255", steps=2)


def test_fused_adam_takes_plain_adams_steps_also_from_moments_in_another_layout(device):
    theirs = nn.Parameter(torch.randn(4, 3, 3, 3, device=device))
    ours = nn.Parameter(theirs.detach().contiguous(memory_format=torch.channels_last))
    plain, fused = torch.optim.Adam([theirs], 0.1, weight_decay=0.01), adam([ours], 0.1, 0.01)
    for _ in range(3):
        version = ours._version
        for weight, optimizer in ((theirs, plain), (ours, fused)):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
        assert ours._version > version
        fused.load_state_dict({**fused.state_dict(), "state": copy.deepcopy(plain.state_dict()["state"])})
    assert fused.param_groups[0]["fused"]
    assert_close(ours, theirs)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed", "16-mixed"])
def test_gradients_are_clipped_under_every_precision(precision, trainer, data_root):
    scaled = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))] if precision == "16-mixed" else []
    runner = trainer(max_steps=1, gradient_clip_val=1e-3, plugins=scaled, precision=None if scaled else precision)
    runner.fit(Classifier(FCnet()), MNIST(data_root, batch_size=8))
    (optimizer,) = runner.optimizers
    first_moment = torch.cat([state["exp_avg"].flatten().double() for state in optimizer.state.values()])
    assert first_moment.norm().item() == pytest.approx(0.1 * 1e-3, rel=0.02)


@pytest.mark.parametrize(("cuda", "native"), [(True, True), (True, False), (False, False)])
def test_only_large_networks_on_a_gpu_with_bfloat16_default_to_it(cuda, native, monkeypatch):
    large = [AKOrNClassifier(tiny_akorn()), XPhiNetPretrain(tiny_akorn(), 8), Classifier(ResNet(18, 1))]
    others = [Classifier(CNN()), PCnetPurifier(tiny_akorn()), Classifier(tiny_akorn(), adversary=Adversary())]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    monkeypatch.setattr(method, "cpu_multiplies", lambda dtype: False)
    assert {model.default_precision("auto") for model in large} == {"bf16-mixed" if native else "32-true"}
    assert {model.default_precision("cpu") for model in large} == {"32-true"}
    assert {model.default_precision("auto") for model in others} == {"32-true"}


def test_on_a_cpu_with_bfloat16_only_an_akorn_that_learns_labels_defaults_to_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(method, "has_avx512", lambda: True)
    monkeypatch.setattr(method, "cpu_multiplies", lambda dtype: True)
    chosen = [AKOrNClassifier(tiny_akorn()).default_precision(each) for each in ("auto", "cpu", "mps")]
    assert chosen == ["bf16-mixed", "bf16-mixed", "32-true"]
    others = (
        XPhiNetPretrain(tiny_akorn(), 8),
        Classifier(ResNet(18, 1)),
        AKOrNClassifier(tiny_akorn(), adversary=Adversary()),
    )
    assert {model.default_precision("cpu") for model in others} == {"32-true"}


def test_a_given_or_stored_precision_beats_the_default_and_scoring_stays_float32(fit, cli, monkeypatch):
    def precision_of(run):
        return on_host(run / "last.ckpt")["neurobust"]["run"]["trainer"]["precision"]

    seen, score = set(), Classifier.score
    monkeypatch.setattr(
        Classifier, "score", lambda self, *args: seen.add((args[0], args[1].dtype)) or score(self, *args)
    )
    monkeypatch.setattr(Classifier, "default_precision", lambda *_: "bf16-mixed")
    default = fit("baseline/fc-mnist")
    assert precision_of(default) == "bf16-mixed" and "bf16-mixed" in (default / "config.yaml").read_text()
    assert seen == {("train", torch.bfloat16), ("val", torch.float32)}
    given = fit("baseline/fc-mnist", "--trainer.precision", "32-true")
    resumed = cli("fit", "--ckpt_path", given / "last.ckpt", "--trainer.max_epochs", 2)
    assert precision_of(given) == precision_of(resumed) == "32-true"


@pytest.mark.parametrize("stride", [1, 3])
def test_a_run_that_max_steps_stops_within_an_epoch_has_a_best_checkpoint_and_resumes(stride, fit, cli):
    limits = ["--trainer.max_epochs", 9, "--trainer.max_steps", 3, "--trainer.check_val_every_n_epoch", stride]
    run = fit("baseline/fc-mnist", *limits, *QUICK, "--monitor", "val/robust_accuracy")
    for saved in map(on_host, (run / "best.ckpt", run / "last.ckpt")):
        assert (saved["global_step"], saved["neurobust"]["run"]["trainer"]["check_val_every_n_epoch"]) == (3, stride)
    resumed = cli("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps", 6)
    assert on_host(resumed / "last.ckpt")["global_step"] == 6


@pytest.mark.parametrize("method", [AKOrNClassifier, XPhiNetPretrain])
def test_inherited_settings_are_in_the_help_and_the_record_with_the_methods_own_defaults(method, cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("fit", "--model.help", method.__name__)
    text = " ".join(capsys.readouterr().out.split())
    assert "The optimiser's step size, at its peak. (type: float, default: 0.0001)" in text
    model = method(tiny_akorn(), schedule="cosine")
    stored = describe(model)["init_args"]
    assert (stored["learning_rate"], stored["optimizer"], stored["schedule"]) == (1e-4, "adam", "cosine")
    assert model.learning_rate == 1e-4 and stored["augmentation"]["init_args"]["flip"]
