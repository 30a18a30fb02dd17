"""The LightningModules and the callback under a user's own Trainer."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import neurobust
from neurobust import Classifier, InputError, evaluate
from neurobust.attacks import PGD, AutoAttack, Distilled
from neurobust.callbacks import Robustness
from neurobust.data import MNIST
from neurobust.networks import CNN
from neurobust.storage.plugin import AtomicCheckpointIO
from opl import AKOrNClassifier, XPhiNetPretrain
from opl.xphinet import XPhiNet
from pcdefense import PCnetPurifier
from tests.miniature import Linear, tiny_akorn


def test_xphinet_losses_and_their_gradients_follow_the_paper():
    net = XPhiNet(tiny_akorn(deterministic=True), 8).double()
    views = torch.rand(3, 5, 1, 8, 8, dtype=torch.float64)
    terms = net(*views)
    z, slow = [net.encoder(view) for view in views[:2]], net.slow_encoder(views[2])
    p = [net.predictor(each) for each in z]

    def cosine(a, b):
        return (F.normalize(a) * F.normalize(b.detach())).sum(1).mean()

    expected = [
        -(cosine(p[0], z[1]) + cosine(p[1], z[0])) / 2,
        sum(F.mse_loss(net.decoder(each), slow) for each in p) / 2,
        -(cosine(p[0], slow) + cosine(p[1], slow)) / 2,
    ]
    for ours, theirs in zip(terms.values(), expected, strict=True):
        gradients = [
            torch.autograd.grad(x, net.encoder.backbone.stem.weight, retain_graph=True) for x in (ours.mean(), theirs)
        ]
        assert_close((ours.mean(), gradients[0]), (theirs, gradients[1]))


def test_the_slow_encoder_trails_the_encoder_and_fine_tuning_starts_from_it(trainer, data_root, tmp_path):
    pretraining = XPhiNetPretrain(tiny_akorn(), projection_dim=8, slow_momentum=0.9, learning_rate=0.1)
    start = copy.deepcopy(pretraining.xphinet.encoder)
    first = trainer(max_steps=1)
    first.fit(pretraining, MNIST(data_root, batch_size=8))
    fast, slow = pretraining.xphinet.encoder, pretraining.xphinet.slow_encoder
    assert_close(
        list(slow.parameters()), [0.9 * a + 0.1 * b for a, b in zip(start.parameters(), fast.parameters(), strict=True)]
    )
    assert (slow.projector[1].num_batches_tracked, fast.projector[1].num_batches_tracked) == (1, 2)

    first.save_checkpoint(tmp_path / "pre.ckpt")
    classifier = AKOrNClassifier(tiny_akorn(), tmp_path / "pre.ckpt", learning_rate=0)
    second = trainer(max_steps=1)
    second.fit(classifier, MNIST(data_root, batch_size=8))
    assert_close(list(classifier.network.parameters())[:-2], list(slow.backbone.parameters())[:-2], rtol=0, atol=0)
    with pytest.raises(InputError, match="pretraining checkpoint"):
        neurobust.load(tmp_path / "pre.ckpt")

    second.save_checkpoint(tmp_path / "fine.ckpt")
    (tmp_path / "pre.ckpt").unlink()
    trainer(max_steps=1).fit(AKOrNClassifier.load_from_checkpoint(tmp_path / "fine.ckpt"), MNIST(data_root))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "build", [lambda: AKOrNClassifier(tiny_akorn()), lambda: PCnetPurifier(CNN())], ids=["opl", "pc"]
)
def test_the_callback_leaves_the_trained_weights_bit_for_bit_the_same(build, precision, trainer, data_root):
    attacks = {"pgd": PGD(1, 2), "surrogate": Distilled(16, 2, width=2, pgd=PGD(1))}
    weights, tracker = [], Robustness(attacks, images=2, draws=2)
    for callbacks in ([], [tracker]):
        torch.manual_seed(0)
        model = build()
        trainer(max_epochs=2, callbacks=callbacks, precision=precision).fit(model, MNIST(data_root, batch_size=16))
        weights.append(model.state_dict())
    assert tracker.report.record["data"] == {"name": "MNIST", "split": "held-out", "images": 2}
    assert_close(*weights, rtol=0, atol=0)


class Own(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Linear(noise=0.01, channels=3)

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self(batch[0])

    test_step = validation_step

    def on_after_batch_transfer(self, batch, index):
        return batch[0].contiguous(memory_format=torch.channels_last), batch[1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
@pytest.mark.parametrize("attacks", ["audit", {"rand": AutoAttack("rand", 1)}], ids=["audit", "autoattack"])
def test_the_callback_gives_evaluates_figure_under_any_loop(stage, attacks, trainer, tmp_path):
    model, settings = Own(), {"attacks": attacks, "eps": 0.01, "effort": 0.02}
    images, labels = model.net.problem(25)
    loader, tracker = DataLoader(TensorDataset(images, labels), 7), Robustness(images=20, **settings)
    runner = trainer(callbacks=[tracker])
    getattr(runner, stage)(model, *[loader] * (2 if stage == "fit" else 1))
    expected = evaluate(model, images[:20], labels[:20], **settings)
    assert torch.equal(tracker.report.adversarial, expected.adversarial)
    logged = runner.callback_metrics[f"{'test' if stage == 'test' else 'val'}/robust_accuracy"]
    assert logged == pytest.approx(expected.robust_accuracy)
    assert (tmp_path / "report.html").exists() == (stage != "fit")


def test_a_second_validation_keeps_the_first_report(trainer, tmp_path):
    model = Own()
    for eps in (0.01, 0.02):
        trainer(callbacks=[Robustness("pgd", eps=eps)]).validate(
            model, DataLoader(TensorDataset(*model.net.problem(4)))
        )
    assert [json.loads(path.read_text())["threat"]["eps"] for path in sorted(tmp_path.rglob("report.json"))] == [
        0.02,
        0.01,
    ]


def test_only_attacked_epochs_can_be_the_best(trainer, tmp_path):
    model, attacked = Own(), []

    class Watch(Callback):
        def on_validation_end(self, trainer, module):
            attacked.append(tracker.report)

    tracker = Robustness("pgd", every_n_epochs=2)
    best = ModelCheckpoint(tmp_path, "{epoch}", "val/robust_accuracy", mode="max", save_top_k=3)
    loader = DataLoader(TensorDataset(*model.net.problem(8)), 4)
    runner = trainer(
        callbacks=[tracker, best, Watch()], enable_checkpointing=True, max_epochs=5, num_sanity_val_steps=0
    )
    runner.fit(model, loader, loader)
    assert attacked[0] is None and attacked[1] is attacked[2] and len(set(map(id, attacked))) == 4
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == [f"epoch={n}.ckpt" for n in (1, 3, 4)]


def test_accuracy_weighs_every_image_the_same(trainer, cnn, digits):
    images, labels = digits.test[:101]
    (metrics,) = trainer().validate(Classifier(cnn), DataLoader(TensorDataset(images, labels), 100))
    assert metrics["val/accuracy"] == pytest.approx((cnn(images).argmax(1) == labels).sum().item() / 101)


def test_a_diverged_run_stops_before_it_saves(trainer, data_root, tmp_path):
    runner = trainer(callbacks=[ModelCheckpoint(tmp_path)], enable_checkpointing=True)
    with pytest.raises(InputError, match="diverged"):
        runner.fit(Classifier(CNN(), optimizer="sgd", learning_rate=1e30), MNIST(data_root, batch_size=8))
    assert not list(tmp_path.glob("*.ckpt"))


def test_an_unrecorded_network_loads_when_it_is_given(trainer, data_root, tmp_path):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))

    model, runner = Classifier(network()), trainer()
    runner.fit(model, MNIST(data_root))
    runner.save_checkpoint(tmp_path / "own.ckpt")
    with pytest.raises(InputError, match="network=MyNet"):
        neurobust.load(tmp_path / "own.ckpt")
    assert_close(neurobust.load(tmp_path / "own.ckpt", network=network()).state_dict(), model.state_dict())


def test_a_resumed_fit_does_not_replay_the_first_epochs_batches(trainer, data_root, tmp_path):
    batches = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batches.append(batch[1].tolist())

    for epochs, start in ((1, None), (2, tmp_path / "first.ckpt")):
        torch.manual_seed(0)
        runner = trainer(max_epochs=epochs, callbacks=[Watch()])
        runner.fit(Classifier(CNN()), MNIST(data_root), ckpt_path=start)
        runner.save_checkpoint(tmp_path / "first.ckpt")
    assert sorted(batches[0]) == sorted(batches[1]) and batches[0] != batches[1]


def test_the_test_loader_gives_the_test_set_also_after_a_fit(trainer, data_root):
    model, data, tracker = Classifier(CNN()), MNIST(data_root), Robustness("pgd", every_n_epochs=0, effort=0.1)
    runner = trainer(callbacks=[tracker])
    runner.fit(model, data)
    runner.test(model, data.test_dataloader())
    assert tracker.report.record["data"] == {"name": "MNIST", "split": "test", "images": 10}


def test_normalised_images_are_refused_before_any_training(trainer):
    model, runner = Own(), trainer(callbacks=[Robustness(every_n_epochs=5)], max_epochs=5)
    images, labels = model.net.problem(4)
    with pytest.raises(InputError, match="Normalise inside the model"):
        runner.fit(model, *[DataLoader(TensorDataset(images - 0.5, labels))] * 2)
    assert runner.global_step == 0


def test_a_method_saves_in_one_step_under_a_users_own_trainer(trainer, data_root):
    (runner := trainer()).fit(Classifier(CNN()), MNIST(data_root))
    assert type(runner.strategy.checkpoint_io) is AtomicCheckpointIO
