import copy
import re
import signal
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from lightning.pytorch import Trainer

from neurobust.assets import MNIST_SAMPLE
from neurobust.cli import main
from neurobust.data import Npz
from neurobust.networks import CNN
from tests import miniature

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def interruptible():
    """A job in the background starts with Ctrl-C ignored, and so does whatever follows an interrupted Trainer."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def digits():
    """The bundled sample of real MNIST."""
    return Npz(MNIST_SAMPLE, held_out=0).contents


@pytest.fixture(scope="session")
def trained_cnn(digits):
    torch.manual_seed(0)
    net = CNN()
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for batch in torch.randint(len(digits.train), (250, 64)):
        images, labels = digits.train[batch]
        F.cross_entropy(net(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.eval()


@pytest.fixture
def cnn(trained_cnn):
    """An undefended MNIST classifier, about 95% accurate."""
    return copy.deepcopy(trained_cnn)


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """A few images of each published data set, in its published format."""
    root = tmp_path_factory.mktemp("data")
    miniature.write_all(root)
    return root


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no network in tests")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
    monkeypatch.setattr("requests.Session.send", refuse)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, offline):
    """Runs the real command in an empty folder, and returns the run folder that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        capsys.readouterr()
        main([str(word) for word in words])
        run.output = capsys.readouterr().out
        found = re.search("Run folder: (.*)", run.output)
        return found and Path(found[1])

    def fails(*words):
        capsys.readouterr()
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(SystemExit) as stopped:
            main([str(word) for word in words])
        message = capsys.readouterr().err
        assert stopped.value.code == 2
        assert message.count("neurobust: error:") == 1
        assert "Traceback" not in message
        assert sorted(tmp_path.rglob("*")) == before
        return message

    run.fails = fails
    return run


@pytest.fixture
def fit(cli, data_root):
    """Trains a preset for one epoch on the miniature data."""

    def run(preset, *words):
        return cli(
            "fit", "-c", preset, "--data.root", data_root, "--data.batch_size", 8, "--trainer.max_epochs", 1, *words
        )

    return run


@pytest.fixture
def trainer(tmp_path):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    return lambda **settings: Trainer(**{**quiet, "default_root_dir": tmp_path, "max_epochs": 1, **settings})
