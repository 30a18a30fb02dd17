"""The robustness callback, and the base that gathers its images."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from neurobust import Classifier, InputError, evaluate
from neurobust.callbacks import Robustness
from neurobust.callbacks.batches import ImageCallback
from neurobust.data import CIFAR10C, Npz
from neurobust.networks import FCnet
from neurobust.report import Comparison
from tests import miniature


def loader(count, shape=(3, 32, 32), batch_size=2):
    return DataLoader(TensorDataset(torch.rand(count, *shape), torch.arange(count) % 10), batch_size)


def small(shape=(3, 32, 32), classes=10):
    return Classifier(FCnet(shape, classes, hidden=[2]))


@pytest.mark.parametrize(("every", "stride", "due"), [(2, 1, [2, 4, 5]), (3, 2, [4]), (0, 1, [])])
def test_the_first_images_are_handed_over_when_they_are_due(every, stride, due, trainer):
    class Watcher(ImageCallback):
        every_n_epochs, images_in_fit = every, 3

        def use(self, trainer, model, images, labels):
            seen.append(("test" if trainer.testing else trainer.current_epoch + 1, labels.tolist()))

    seen, model, images = [], small(), loader(5)
    runner = trainer(max_epochs=5, check_val_every_n_epoch=stride, callbacks=[Watcher()])
    runner.fit(model, images, images)
    runner.test(model, images)
    assert seen == [*((epoch, [0, 1, 2]) for epoch in due), ("test", [0, 1, 2, 3, 4])]


def test_no_pass_exceeds_the_batch_size_and_no_attack_logs_no_robust_accuracy(trainer, data_root):
    model, sizes = small(), []
    model.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    callback = Robustness({}, corruptions=CIFAR10C(data_root, kinds=["fog"]), batch_size=2)
    (metrics,) = trainer(callbacks=[callback]).validate(model, loader(4))
    assert ([row["images"] for row in callback.report.corruptions], max(sizes)) == ([3] * 5, 2)
    assert "val/robust_accuracy" not in metrics


@pytest.mark.parametrize("name", ["labels", "fog"])
def test_a_damaged_corruption_file_is_found_before_the_model_runs(name, trainer, tmp_path):
    miniature.write_corrupted(tmp_path, "CIFAR-10-C")
    path, model, calls = tmp_path / "CIFAR-10-C" / f"{name}.npy", small(), []
    path.write_bytes(path.read_bytes()[:-1])
    model.network.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(InputError, match=rf"{name}\.npy"):
        trainer(callbacks=[Robustness(corruptions=CIFAR10C(tmp_path))]).validate(model, loader(4))
    assert not calls


def test_only_models_trained_on_the_same_images_are_seeds(trainer, tmp_path):
    labels, reports = np.arange(10) % 2, []
    for number, pixels in enumerate([0, 0, 1]):
        path, callback = tmp_path / f"{number}.npz", Robustness({})
        images = {"train_x": miniature.pixels(10, 6, 6, seed=pixels), "test_x": miniature.pixels(10, 6, 6, seed=9)}
        np.savez(path, **images, train_y=labels, test_y=labels)
        fitter = trainer()
        fitter.fit(small((1, 6, 6), 2), Npz(path))
        fitter.save_checkpoint(checkpoint := tmp_path / f"{number}.ckpt")
        trainer(callbacks=[callback]).validate(small((1, 6, 6), 2), Npz(tmp_path / "0.npz"), ckpt_path=checkpoint)
        callback.report.typed.model.training_seed = number
        reports.append(callback.report)
    assert [row["runs"] for row in Comparison(reports).rows] == [2, 1]


def test_validate_returns_robust_accuracy_and_a_normalising_loader_gives_the_result_of_evaluate(trainer):
    images, labels, model = torch.randint(256, (6, 3, 32, 32)) / 255, torch.arange(6), small()
    callback = Robustness("pgd", effort=0.1, mean=[0.4, 0.5, 0.6], std=0.25)
    normalised = TensorDataset((images - torch.tensor(callback.mean).view(3, 1, 1)) / 0.25, labels)
    (metrics,) = trainer(callbacks=[callback]).validate(model, DataLoader(normalised, 4))
    direct = evaluate(model, images, labels, "pgd", effort=0.1, mean=callback.mean, std=0.25)
    assert metrics["val/robust_accuracy"] == pytest.approx(direct.robust_accuracy)
    assert torch.equal(callback.report.adversarial, direct.adversarial)


def test_with_an_ema_both_accuracies_are_logged(trainer):
    model = Classifier(FCnet((3, 32, 32), 10, hidden=[]), ema_decay=0.99, learning_rate=0.1)
    runner, data = trainer(max_epochs=4), loader(10)
    runner.fit(model, data, data)
    images, labels = data.dataset.tensors
    for name, network in (("val/accuracy", model.network), ("val/latest_accuracy", model.latest)):
        assert runner.callback_metrics[name] == pytest.approx((network(images).argmax(1) == labels).sum() / 10)
