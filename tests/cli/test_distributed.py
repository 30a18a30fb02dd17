"""Both OPL stages on two ranks, through the real command. Each rank imports this file for its Witness."""

import os
import subprocess
import sys

import torch
from lightning.pytorch import Callback
from torch.testing import assert_close

from opl.fast.convolution import Convolution
from tests.miniature import on_host
from tests.paths import ROOT


class Witness(Callback):
    """Saves what its rank started from, trained on and validated with. Every convolution runs in planes."""

    def on_train_start(self, trainer, module):
        for part in module.modules():
            if isinstance(part, Convolution):
                part.tile_side = 32
        self.seen = {"start": {name: value.clone() for name, value in module.state_dict().items()}, "images": []}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen["images"].append(batch[0])
        self.seen["draw"] = torch.rand(4)

    def on_validation_end(self, trainer, module):
        torch.save({**self.seen, "end": module.state_dict()}, f"{type(module).__name__}-{trainer.global_rank}.pt")


def on_two_ranks(folder, data_root, name, preset, *words):
    model = ["--model.network.channels=2", "--model.network.steps=1", "--model.learning_rate=0.01"]
    ranks = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.max_epochs=1"]
    rest = [
        f"--data.root={data_root}",
        "--data.batch_size=4",
        "--trainer.callbacks+=tests.cli.test_distributed.Witness",
    ]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "neurobust", "fit", "-c", preset, *model, *ranks, *rest, *words]
    subprocess.run(command, check=True, timeout=240, cwd=folder, env=environment)
    first, second = (on_host(folder / f"{name}-{rank}.pt") for rank in range(2))

    assert_close(first["end"], second["end"], rtol=0, atol=0)
    assert not torch.equal(first["draw"], second["draw"])
    ours, theirs = (torch.cat(rank["images"]).flatten(1) for rank in (first, second))
    assert torch.cdist(ours, theirs).min() > 0.1
    (checkpoint,) = folder.glob(f"runs/*{name}/last.ckpt")
    assert_close(on_host(checkpoint)["state_dict"], second["end"], rtol=0, atol=0)
    moved = {key for key, value in first["end"].items() if not torch.equal(value, first["start"][key])}
    return checkpoint, first, moved


def test_two_ranks_keep_weights_batchnorm_and_the_slow_encoder_in_step(tmp_path, data_root):
    stage = ["XPhiNetPretrain", "opl/pretrain-cifar10", "--model.projection_dim=8"]
    checkpoint, pretrained, moved = on_two_ranks(tmp_path, data_root, *stage)
    coupling, statistics = "oscillators.0.coupling.weight", "readouts.0.output.0.running_mean"
    for encoder in ("encoder", "slow_encoder"):
        assert {f"xphinet.{encoder}.backbone.{key}" for key in (coupling, statistics)} <= moved

    stage = ["AKOrNClassifier", "opl/finetune-cifar10", "-c", "opl/fast", f"--model.pretrained={checkpoint}"]
    _, tuned, moved = on_two_ranks(tmp_path, data_root, *stage)
    assert {f"network.{key}" for key in (coupling, statistics, "head.weight")} <= moved
    assert torch.equal(
        tuned["start"][f"network.{coupling}"], pretrained["end"][f"xphinet.slow_encoder.backbone.{coupling}"]
    )
