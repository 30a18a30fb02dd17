"""What a checkpoint and a report say that training cost."""

import time

import pytest
from lightning.pytorch import Callback

from neurobust import Classifier, Report
from neurobust.callbacks import Robustness
from neurobust.data import MNIST, Npz
from neurobust.networks import CNN
from neurobust.storage import checkpoints
from opl import AKOrNClassifier, XPhiNetPretrain
from tests.miniature import tiny_akorn
from tests.paths import FIXTURES

FORMAT_1 = FIXTURES / "format-1"


def test_cost_adds_up_across_resumes_and_leaves_validation_out(trainer, data_root, tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "process_time", lambda: 2 * now[0])

    class Clock(Callback):
        def on_train_batch_end(self, *_):
            now[0] += 1

        def on_validation_batch_end(self, *_):
            now[0] += 100

    data, path = MNIST(data_root, batch_size=1000), tmp_path / "last.ckpt"
    for epochs, start in ((2, None), (3, path)):
        runner = trainer(max_epochs=epochs, callbacks=[Clock()])
        runner.fit(Classifier(CNN()), data, ckpt_path=start)
        now[0] += 100
        runner.save_checkpoint(path)
    images = 3 * (len(data.contents.train) - len(data.held_out_split))
    assert checkpoints.read(path).run["training_cost"] == {"images": images, "seconds": 3, "cpu_seconds": 6}


def test_a_report_states_both_stages_and_still_groups_repeats(trainer, data_root, tmp_path):
    records, data = [], MNIST(data_root, batch_size=4)
    for _ in range(2):
        first, second = trainer(max_steps=1), trainer(max_steps=2)
        first.fit(XPhiNetPretrain(tiny_akorn(), projection_dim=8), data)
        first.save_checkpoint(tmp_path / "pre.ckpt")
        second.fit(AKOrNClassifier(tiny_akorn(), tmp_path / "pre.ckpt"), data)
        second.save_checkpoint(tmp_path / "fine.ckpt")
        tracker = Robustness({}, images=2, draws=1)
        trainer(callbacks=[tracker]).validate(AKOrNClassifier(tiny_akorn()), data, ckpt_path=tmp_path / "fine.ckpt")
        records.append(tracker.report.record)
    cost, other = (record["model"]["training_cost"] for record in records)
    assert (cost["images"], cost["sources"]["pretraining"]["images"]) == (8, 4)
    assert 0 < cost["seconds"] != other["seconds"] and records[0]["group"] == records[1]["group"]
    assert Report.load(tmp_path).record["model"]["training_cost"] == cost


@pytest.mark.parametrize("stage", ["validate", "fit"])
def test_the_cost_of_an_older_checkpoint_stays_unknown(stage, trainer):
    model, data = Classifier.load_from_checkpoint(FORMAT_1 / "cnn.ckpt"), Npz(FORMAT_1 / "noise.npz")
    getattr(trainer(max_epochs=2), stage)(model, datamodule=data, ckpt_path=FORMAT_1 / "cnn.ckpt")
    assert model.provenance()["training_cost"] is None
