"""Every shipped preset goes through the real command. One that no test here takes fails the first test."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from scipy.linalg import hadamard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import neurobust
from neurobust.configs import presets
from neurobust.data import Npz
from neurobust.data.published import CORRUPTIONS
from tests.miniature import QUICK, TINY_AKORN, on_host, record_of
from tests.paths import SHARED

CONFIGS = {name: yaml.safe_load(path.read_text()) for name, path in presets().items()}
TINY_RESNET = ["--model.network.channels", 1]
TINY_HEADS = ["--model.projection_dim", 8]

# Whole recipes and suites are found by their folder. Any other preset needs a line below.
CLASSIFIERS = [name for name in CONFIGS if name.startswith(("baseline/", "pc/"))]
SUITES = [name for name, config in CONFIGS.items() if name.startswith("eval/") and set(config) == {"robustness"}]
# The presets of each stage, and settings that the fine-tuned model must end with.
STACKS = {
    "x-phinet": (
        ["opl/pretrain-cifar10", "opl/small", "opl/n4", "opl/t5", "opl/deterministic"],
        ["opl/finetune-cifar10", "opl/small", "opl/n4", "opl/t5", "opl/deterministic", "opl/finetune-short"],
        {"oscillator_dim": 4, "steps": 5, "deterministic": True},
    ),
    "simsiam": (["opl/pretrain-cifar100", "opl/simsiam"], ["opl/finetune-cifar100", "opl/ema"], {"num_classes": 100}),
    "byol": (["opl/pretrain-cifar10", "opl/byol", "opl/fast"], ["opl/finetune-cifar10"], {"gradient_steps": None}),
    "xphinet": (["opl/pretrain-cifar10", "opl/fast"], ["opl/finetune-cifar10", "opl/fast"], {"gradient_steps": 1}),
    "v2": (["opl/pretrain-v2"], ["opl/finetune-v2"], {"oscillator_dim": 2, "steps": 3, "drive_gain": 3.5}),
    "resnet": (["opl/pretrain-cifar10", "opl/resnet50"], ["baseline/resnet50-cifar10"], {"depth": 50}),
}
ON_AKORN = ["eval/dynamics", "eval/draws-8"]
STUDIES = {"eval/pcnet-study": "mnist", "eval/pcnet-study-cifar10": "cifar10"}


def stacked(names):
    return [word for name in names for word in ("-c", name)]


def small_classifier(fit, preset):
    return fit(f"baseline/fc-{'mnist' if 'mnist' in preset else 'cifar10'}", "--model.network.hidden=[4]") / "last.ckpt"


def test_every_preset_is_run_here():
    in_stacks = [name for first, second, _ in STACKS.values() for name in first + second]
    assert {*CLASSIFIERS, *SUITES, *in_stacks, *ON_AKORN, *STUDIES} == set(CONFIGS)


@pytest.mark.parametrize("preset", CLASSIFIERS)
def test_each_baseline_and_purifier_preset_trains_and_validates(preset, fit, cli):
    words = [*TINY_RESNET, "--trainer.limit_train_batches", 1] if "ResNet" in json.dumps(CONFIGS[preset]) else []
    if preset.endswith("-best"):
        words = ["--model.classifier", small_classifier(fit, preset)]
    if preset == "baseline/adversarial-small":
        preset, words = "baseline/adversarial-cifar10", ["-c", preset, *TINY_RESNET, "--trainer.max_steps", 2]
    run = fit(preset, *words)
    assert {"last.ckpt", "best.ckpt", "config.yaml"} <= {path.name for path in run.iterdir()}
    record = record_of(cli("validate", "--ckpt_path", run / "best.ckpt", *QUICK))
    assert record["data"]["split"] == "test"
    assert record["threat"]["text"] == ("Linf 0.1" if "mnist" in preset else "Linf 8/255")


@pytest.fixture
def linear(cli):
    """A linear model of ten orthogonal patterns of +1 and -1, and six images, of which the last is mislabelled.

    An image is grey plus its class's pattern times an amplitude. It withstands a Linf budget below that amplitude,
    and an L2 budget below sqrt(3072 / 2) times it: 0.5 stands for 3.25 / 255.
    """
    patterns = torch.tensor(hadamard(16)[1:11]).view(10, 1, 4, 4).float().expand(-1, 3, -1, -1)
    patterns = F.interpolate(patterns, scale_factor=8)
    images = 0.5 + torch.tensor([1, 3, 5, 12, 24, 24]).view(-1, 1, 1, 1) / 255 * patterns[:6]
    np.savez("own.npz", train_x=images, train_y=[9] * 6, test_x=images, test_y=[0, 1, 2, 3, 4, 9])
    torch.save({"dense.1.weight": patterns.flatten(1) / 30, "dense.1.bias": torch.zeros(10)}, "linear.pt")
    model = ["-c", "baseline/fc-cifar10", "--weights=linear.pt", "--model.network.hidden=[]", "--model.learning_rate=0"]
    return cli("fit", *model, "--data=Npz", "--data.root=own.npz", "--trainer.max_epochs=1") / "last.ckpt"


@pytest.mark.parametrize("preset", SUITES)
def test_each_suite_preset_finds_the_closed_form_of_a_linear_model(preset, linear, cli, data_root):
    wanted = CONFIGS[preset]["robustness"]
    words = ["--robustness.attacks.transfer.source", linear] if "transfer" in preset else []
    words += ["--robustness.corruptions.root", data_root] if "corruptions" in wanted else []
    folder = cli("validate", "--ckpt_path", linear, "-c", preset, *words)
    record, suite = record_of(folder), wanted.get("attacks", "audit")
    assert record["suite"] == (suite if isinstance(suite, str) else "custom")
    assert (folder / "report.html").stat().st_size > 1000

    def right(rows):
        return [round(6 * row["accuracy"]["value"]) for row in rows]

    assert record["accuracy"]["expected"]["clean"]["value"] == pytest.approx(5 / 6)
    assert min(right(record["attacks"]), default=None) == (None if suite == {} else 3 if "norm" in wanted else 2)
    assert right(record["curves"]["eps"]) == ([5, 4, 3, 2, 1] if "eps_sweep" in wanted else [])
    assert [point["at"] for point in record["curves"]["noise"]] == wanted.get("noise_sweep", [])
    assert right(record["curves"]["noise"])[:2] == ([5, 5] if "noise_sweep" in wanted else [])

    expected, model = {}, neurobust.load(linear)
    for kind in CORRUPTIONS[:15] if "corruptions" in wanted else ():
        pixels = np.load(data_root / ("CIFAR-100-C" if "100" in preset else "CIFAR-10-C") / f"{kind}.npy")
        hits = model(torch.tensor(pixels).movedim(3, 1) / 255).argmax(1).view(5, 3) == torch.arange(3)
        expected |= {(kind, severity): value for severity, value in enumerate(hits.double().mean(1).tolist(), 1)}
    scored = {(row["kind"], row["severity"]): row["accuracy"]["value"] for row in record["corruptions"]}
    assert scored == pytest.approx(expected)


@pytest.mark.parametrize("name", STACKS)
def test_each_stack_pretrains_fine_tunes_and_validates(name, fit, cli):
    first, second, settings = STACKS[name]
    tiny = TINY_RESNET if name == "resnet" else ["--model.network.channels", 4, "--model.network.layers", 1]
    short = [*tiny, "--trainer.max_epochs", 1, "--trainer.limit_train_batches", 2]
    pretrained = fit(*stacked(first)[1:], *short, *TINY_HEADS) / "last.ckpt"
    method = name if name in ("simsiam", "byol") else "xphinet"
    assert method in pretrained.parent.name.lower()
    assert len(EventAccumulator(str(pretrained.parent)).Reload().Scalars("val/knn_accuracy")) == 1

    run = fit(*stacked(second)[1:], *short, "--model.pretrained", pretrained, "--model.learning_rate", 0)
    model, stored = neurobust.load(run / "last.ckpt"), on_host(pretrained)["state_dict"]
    encoder = {"simsiam": "simsiam.encoder", "byol": "byol.encoder"}.get(name, "xphinet.slow_encoder")
    for key, weight in list(model.network.named_parameters())[:-2]:
        assert torch.equal(weight, stored[f"{encoder}.backbone.{key}"])

    record = record_of(cli("validate", "--ckpt_path", run / "best.ckpt", *QUICK))["model"]
    assert settings.items() <= record["settings"]["init_args"]["network"]["init_args"].items()
    assert record["weights_in_use"] == ("EMA, decay 0.999" if "opl/ema" in second else None)
    assert record["random"] == (name in ("simsiam", "byol", "xphinet", "v2"))


def test_the_presets_for_an_akorn_draw_it_and_average_its_draws(fit, cli):
    checkpoint = fit("opl/finetune-cifar10", *TINY_AKORN) / "last.ckpt"
    few = ["--robustness.images", 2, "--robustness.draws", 2]
    folder = cli("validate", "--ckpt_path", checkpoint, *stacked(ON_AKORN), "--robustness.attacks", "{}", *few)
    assert (record_of(folder)["model"]["averaged_draws"], record_of(folder)["attacks"]) == (8, [])
    assert "val/robust_accuracy" not in EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    assert {path.stem for path in folder.glob("dynamics/*.png")} == {"phases", "energy", "divergence"}
    assert json.loads((folder / "dynamics" / "dynamics.json").read_text())["images"] == 8


@pytest.mark.parametrize(("preset", "data"), STUDIES.items())
def test_each_study_preset_writes_a_study(preset, data, fit, cli):
    classifier = small_classifier(fit, data)
    purifier = fit(f"pc/{data}", "--model.classifier", classifier, "--model.network.hidden=[4]") / "last.ckpt"
    brief = {"steps": 2, "targets": 1, "adaptive_images": 1, "effort": 0.002}
    words = [f"--trainer.callbacks.{name}={value}" for name, value in brief.items()]
    folder = cli("validate", "--ckpt_path", purifier, "-c", preset, *words)
    assert brief.items() <= json.loads((folder / "study.json").read_text())["settings"].items()
    assert "needs a PCnetPurifier" in cli.fails("validate", "--ckpt_path", classifier, "-c", preset)


@pytest.mark.skipif(not (SHARED / "data" / "cifar100").is_dir(), reason="needs the sample of CIFAR-100")
def test_the_cifar100_presets_train_and_validate_on_the_real_sample(cli, tmp_path):
    subprocess.run([sys.executable, SHARED / "data" / "unpack.py", tmp_path, "cifar100"], check=True)
    data = ["--data", "Npz", "--data.root", "cifar100-sample.npz", "--data.held_out", 64]
    both = ["-c", "opl/small", "-c", "opl/deterministic", *data, *TINY_AKORN, "--trainer.max_steps", 5]
    pretrained = cli("fit", "-c", "opl/pretrain-cifar100", *both, *TINY_HEADS, "--knn.images", 64) / "best.ckpt"
    checkpoint = cli("fit", "-c", "opl/finetune-cifar100", *both, "--model.pretrained", pretrained) / "best.ckpt"
    folder = cli("validate", "--ckpt_path", checkpoint, *QUICK, "--trainer.limit_val_batches", 4)
    images, labels = Npz("cifar100-sample.npz").contents.test[:256]
    loss = F.cross_entropy(neurobust.load(checkpoint)(images), labels).item()
    assert len(record_of(folder)["class_names"]) == 100
    assert EventAccumulator(str(folder)).Reload().Scalars("val/loss")[0].value == pytest.approx(loss, rel=1e-4)
