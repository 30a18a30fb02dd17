"""SIGTERM, a full disk, and two runs at once."""

import errno
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

from neurobust.attacks import Attack
from neurobust.storage.files import empty_folder, replacing
from neurobust.storage.jobs import SavedJobs
from tests.miniature import on_host, record_of


@dataclass(frozen=True)
class Stalling(Attack):
    """Leaves the images as they are. At the batch numbered `stall_at`, its process is sent SIGTERM while it waits."""

    stall_at: ClassVar[int | None] = None
    batches: ClassVar[list] = []

    def perturb(self, target, images, labels, threat):
        self.batches.append(len(images))
        if len(self.batches) == self.stall_at:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        return images


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_ends_an_attack_at_once_and_the_same_command_goes_on(cli, data_root, monkeypatch):
    Path("own.yaml").write_text(f"robustness: {{attacks: {{a: {{class_path: {__name__}.Stalling}}}}}}")
    words = ["validate", "--ckpt_path", "cnn-mnist", "--data.root", data_root, "-c", "own.yaml"]
    handler, start = signal.getsignal(signal.SIGTERM), time.monotonic()
    monkeypatch.setattr("neurobust.inspection.context.usual_batch_size", lambda *_: 2)
    monkeypatch.setattr("neurobust.evaluation.forecast._TRIAL", math.inf)  # a slow machine would try the attack first
    monkeypatch.setattr(Stalling, "batches", [])
    monkeypatch.setattr(Stalling, "stall_at", 3)
    with pytest.raises(SystemExit, match="143"):
        cli(*words)
    assert time.monotonic() - start < 50 and signal.getsignal(signal.SIGTERM) == handler
    assert record_of(cli(*words))["attacks"][0]["images"] == 10
    assert len(Stalling.batches) == 8 + 1
    assert not list(Path("runs/.unfinished").iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_ends_a_fit_in_one_message_and_keeps_the_checkpoints(data_root, tmp_path):
    (tmp_path / "filling.py").write_text(
        "import resource\n"
        "from lightning.pytorch import Callback\n"
        "class Disk(Callback):\n"
        "    def on_train_epoch_start(self, trainer, module):\n"
        "        if trainer.current_epoch == 1:\n"
        "            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    )
    words = ["fit", "-c", "baseline/fc-mnist", f"--data.root={data_root}", "--trainer.callbacks+=filling.Disk"]
    done = subprocess.run(
        [sys.executable, "-m", "neurobust", *words], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stderr.count("neurobust: error:")) == (2, 1) and "Traceback" not in done.stderr
    assert [on_host(path)["epoch"] for path in tmp_path.glob("runs/*/*.ckpt*")] == [0, 0]


def test_a_failed_write_names_its_file_and_leaves_the_earlier_one_alone(tmp_path):
    (path := tmp_path / "report.json").write_text("whole")
    with pytest.raises(OSError, match=r"No space.*report\.json'"), replacing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["whole"]


def test_two_commands_never_get_one_output_folder(tmp_path):
    (tmp_path / "demo").mkdir()
    with empty_folder(tmp_path / "demo") as first, empty_folder(tmp_path / "demo") as second:
        assert (first.name, second.name) == ("demo", "demo-2")
        (first / "report.json").touch()
    with empty_folder(tmp_path / "demo") as third:
        assert third == second


def test_two_identical_evaluations_keep_their_jobs_apart_and_a_later_one_finds_what_is_left(tmp_path):
    job, first = {"result": 1, "spent": {}}, SavedJobs(tmp_path / "key")
    first.put("mine", job)

    script = f"from {SavedJobs.__module__} import *; SavedJobs(Path('key')).put('theirs', {job})"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert first.get("theirs") is None
    first.delete()
    later = SavedJobs(tmp_path / "key")
    assert (later.get("theirs"), later.get("mine")) == (job, None)
    later.delete()
    assert not list(tmp_path.iterdir())
