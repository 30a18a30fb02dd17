"""Tiny random models of each library see what their own libraries would give them, and never less in silence."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

import neurobust
from neurobust import InputError, evaluate
from neurobust.stock import Pretrained
from tests.miniature import pixels, record_of

TINY = "test_resnet"
IMAGES, LABELS = torch.rand(2, 3, 32, 32), torch.tensor([0, 1])


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(["Egyptian_cat", "n02123045", "coffee mug"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(pixels(50 + 9 * seed, 70, 3, seed=seed)).save(tmp_path / "photos" / name / "1.png")
    return tmp_path / "photos"


@pytest.fixture
def vit(tmp_path):
    """A folder as transformers saves it."""
    names = dict(enumerate(timm.data.ImageNetInfo().label_descriptions()))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=32, id2label=names, initializer_range=0.5)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6])
    processor.save_pretrained(tmp_path / "vit")
    return str(tmp_path / "vit")


def test_each_librarys_model_gives_its_own_logits_on_a_picture(vit):
    picture = Image.fromarray(pixels(90, 70, 3))
    for name, pretrained in ((f"timm/{TINY}", False), ("torchvision/squeezenet1_1", False), (vit, True)):
        ours = Pretrained(name, pretrained)
        if name == vit:
            given = transformers.AutoImageProcessor.from_pretrained(vit)(picture, return_tensors="pt").pixel_values
        elif "timm" in name:
            given = timm.data.create_transform(**timm.data.resolve_model_data_config(ours.model))(picture)[None]
        else:
            given = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()(picture)[None]
        theirs = ours.model(given)
        torch.testing.assert_close(ours(ours.declared.prepare(picture)[None] / 255), getattr(theirs, "logits", theirs))
        assert ours.declared.classes.names[1] == "goldfish"


def test_one_command_attacks_a_model_by_name_on_a_few_classes_named_in_any_way(cli, vit, photos):
    folder = cli("validate", "--model", vit, "--data=ImageFolder", "--data.root", photos, "--robustness.attacks=pgd")
    rows = record_of(folder)["per_image"]
    found = dict(zip(rows["source"], rows["label"], strict=True))
    assert found == {"Egyptian_cat/1.png": 285, "n02123045/1.png": 281, "coffee mug/1.png": 504}
    assert "mean 0.4, 0.5, 0.6" in record_of(folder)["notes"][0]
    (photos / "coffee mug").rename(photos / "crane")
    assert "lacks: crane" in cli.fails("validate", "--model", vit, "--data=ImageFolder", "--data.root", photos)


def test_own_weights_and_a_torchvision_data_set_by_its_class_path(cli, photos):
    torch.save((model := timm.create_model(TINY).eval()).state_dict(), "own.pt")
    data = ["--data", "torchvision.datasets.ImageFolder", "--data.root", photos, "--data.allow_empty", "true"]
    folder = cli("validate", "--model", f"timm/{TINY}", "--weights", "own.pt", *data, "--robustness.attacks={}")
    direct = evaluate(model, torchvision.datasets.ImageFolder(photos), attacks={}).record["per_image"]
    rows = record_of(folder)["per_image"]
    order = np.argsort(rows["index"])
    assert direct["label"] == [285, 504, 281] == [rows["label"][row] for row in order]
    assert direct["margin"] == pytest.approx([rows["margin"][row] for row in order], abs=1e-4)


def test_a_bare_model_gets_its_own_normalisation_once(vit):
    bare = (
        timm.create_model(TINY).eval(),
        transformers.AutoModelForImageClassification.from_pretrained(vit),
    )
    for model, mean in zip(bare, (bare[0].pretrained_cfg["mean"], (0.4, 0.5, 0.6)), strict=True):
        std = getattr(model, "pretrained_cfg", {"std": [0.5] * 3})["std"]
        wrapped = nn.Sequential(torchvision.transforms.Normalize(mean, std), model)
        own, by_hand = (evaluate(each, IMAGES, LABELS, {}) for each in (model, wrapped))
        assert own.record["per_image"]["margin"] == pytest.approx(by_hand.record["per_image"]["margin"], abs=1e-5)
        assert "was normalised" in own.notes[0] and not own.findings + by_hand.findings + by_hand.notes


def test_where_the_normalisation_cannot_be_known_a_finding_names_it():
    inner = timm.create_model(TINY, num_classes=2).eval()
    for model in (torchvision.models.squeezenet1_1(num_classes=2), inner, nn.Sequential(inner), lambda x: inner(x)):
        assert [finding.kind for finding in evaluate(model, IMAGES, LABELS, {}).findings] == ["normalisation"]
    assert not evaluate(nn.Sequential(inner), IMAGES, LABELS, {}, mean=0, std=1).findings


def test_bad_names_are_refused_and_a_checkpoint_fetches_nothing_unless_trusted(trainer, tmp_path):
    for name in ("timm/no_such_net", "torchvision/resnet18.no_such_weights"):
        with pytest.raises(InputError, match=f"cannot open {name}"):
            evaluate(name, IMAGES, LABELS)
    runner = trainer()
    runner.strategy.connect(neurobust.Classifier(Pretrained(f"timm/{TINY}", False)))
    runner.lightning_module.trainer = runner
    runner.save_checkpoint(tmp_path / "own.ckpt")
    with pytest.raises(InputError, match=r"--trust neurobust\.stock\.Pretrained"):
        neurobust.load(tmp_path / "own.ckpt")
    assert neurobust.load(tmp_path / "own.ckpt", trust=[Pretrained])(IMAGES).shape == (2, 1000)


def test_a_model_without_class_names_keeps_the_labels_of_a_data_set_with_numbered_folders(tmp_path):
    for name in range(11):
        (tmp_path / str(name)).mkdir()
        Image.fromarray(pixels(8, 8, 3)).save(tmp_path / str(name) / "1.png")
    data = torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.ToTensor())
    assert evaluate(timm.create_model(TINY, num_classes=11), data, attacks={}).per_image["label"] == data.targets
