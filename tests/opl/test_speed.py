"""The fast paths work where their tools are missing, and the benchmark runs. Nothing here is timed."""

import itertools
import os
import subprocess
import sys
import time

import pytest
import torch

from neurobust.data import CIFAR10, module
from tests.miniature import SIMULATED, not_simulated


@not_simulated
def test_training_runs_where_it_would_compile_but_no_compiler_is_installed(tmp_path, data_root):
    script = (
        "from opl.fast import pixelwise; pixelwise.compiled_devices.add('cpu'); pixelwise._WORTH_COMPILING = 0; "
        "from neurobust.cli import main; main()"
    )
    words = ["fit", "-c", "opl/finetune-cifar10", "--model.network.channels=2", f"--data.root={data_root}"]
    bare = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    result = subprocess.run(
        [sys.executable, "-c", script, *words, "--trainer.max_epochs=1", "--trainer.accelerator=cpu"],
        env={**bare, "PATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr.count("UserWarning: AKOrN runs uncompiled") == 1
    (checkpoint,) = tmp_path.glob("runs/*/last.ckpt")
    assert torch.load(checkpoint)["global_step"] == 1


def test_training_images_move_to_the_device_once_if_it_has_room(monkeypatch, data_root, trainer):
    data = CIFAR10(data_root, batch_size=4)
    data.trainer = trainer()
    monkeypatch.setattr(type(data.trainer.strategy), "root_device", property(lambda _: torch.device("meta")))
    assert data.train_dataloader().dataset is data.train_split
    monkeypatch.setattr(module, "_has_room", lambda *_: True)
    images, labels = next(iter(data.train_dataloader()))
    assert (images.is_meta, labels.is_meta, images.shape, images.dtype) == (True, True, (4, 3, 32, 32), torch.float32)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_benchmark_prints_a_row_for_each_task(capsys, monkeypatch, device):
    pytest.importorskip("torchattacks")
    import speed

    if SIMULATED:
        monkeypatch.setattr("torch.cuda.reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(speed, "_sizes", lambda *_: [(2, 1)])
    monkeypatch.setattr(speed.logging, "disable", lambda level: None)
    monkeypatch.setattr("neurobust.evaluation.schedule.findings_for", lambda *_: [])
    speed.main(["--device", device.type, "--channels", "2", "--oscillator-dim", "2", "--patience", "0"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
    assert len([row for row in rows if "bf16-mixed" not in row[0]]) == 9
    assert all(float(ours) > 0 and float(plain) > 0 for *_, ours, plain, _, _, _ in rows)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_ratio_is_that_of_the_median_times_without_the_first_run(capsys, monkeypatch):
    pytest.importorskip("torchattacks")
    import speed

    now = [0.0]

    def job_of(*seconds):
        durations = itertools.chain(seconds[:-1], itertools.repeat(seconds[-1]))
        return lambda: lambda: now.__setitem__(0, now[0] + next(durations))

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(speed.logging, "disable", lambda level: None)
    monkeypatch.setattr(speed.tasks, "gradient", lambda case: {"ours": job_of(9, 7, 2), "plain": job_of(1, 5)})
    words = "--device cpu --tasks gradient --channels 2 --oscillator-dim 2 --batch 1 --patience 30"
    speed.main(words.split())
    assert capsys.readouterr().out.splitlines()[-1].startswith("| ours | 2 | 2 | 1 | 2 | 5 | 2.50 |")
