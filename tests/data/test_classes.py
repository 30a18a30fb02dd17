"""Each picture gets the label that the model has for its class."""

import shutil

import numpy as np
import pytest
import torchvision
from PIL import Image

from neurobust import InputError, Report
from neurobust.data import ImageFolder, Npz
from tests.data.folders import shades, write
from tests.miniature import QUICK, pixels

NUMBERS = [str(number) for number in range(11)]


def classes(root, names, splits=("test",)):
    for shade, name in enumerate(names):
        write(root, " ".join(f"{split}/{name}" for split in splits), shade)
    return root


@pytest.mark.parametrize(
    ("folders", "model", "labels"),
    [
        (NUMBERS, NUMBERS, range(11)),
        (NUMBERS, sorted(NUMBERS), [0, 1, 3, 4, 5, 6, 7, 8, 9, 10, 2]),
        (["03", "07"], NUMBERS, [3, 7]),
        (["Cat", "sea_lion"], ["sea lion", "cow", "cat"], [2, 0]),
        (["b", "a"], ["A", "a", "B", "b"], [3, 1]),
        (["dog"], ["cat", "dog"], [1]),
        (["0", "1"], ["dog", "cat", "cow"], [0, 1]),
        (["cat", "dog"], ["0", "1"], [0, 1]),
    ],
)
def test_classes_are_matched_by_name(folders, model, labels, tmp_path):
    splits = ("train", "test") if len(folders) > 1 else ("test",)
    data = ImageFolder(classes(tmp_path, folders, splits), held_out=0)
    data.setup("validate")
    for _ in range(2):
        data.match_classes(model)
        for split in splits:
            assert shades(getattr(data, f"{split}_split")) == dict(enumerate(labels))
    assert data.shape_settings()["num_classes"] == len(model)


@pytest.mark.parametrize("model", [["cat", "cow"], NUMBERS, ["cat", "dog", "dog"]])
def test_a_class_that_the_model_lacks_is_named(model, tmp_path):
    with pytest.raises(InputError, match=r"model lacks: (cat, )?dog"):
        ImageFolder(classes(tmp_path, ["cat", "dog"])).match_classes(model)


def test_labels_without_names_are_the_models_own(tmp_path):
    np.savez(tmp_path / "own.npz", train_x=pixels(3, 8, 8), train_y=[1, 0, 1])
    data = Npz(tmp_path / "own.npz")
    data.match_classes(np.array(["dog", "cat", "cow"]))
    assert (data.contents.train.labels.tolist(), data.contents.class_names) == ([1, 0, 1], ["dog", "cat", "cow"])


def test_class_names_give_the_models_order(tmp_path):
    data = ImageFolder(classes(tmp_path, ["cat", "dog"]), class_names=["dog", "cow", "cat"])
    assert (shades(data.test_split), data.shape_settings()["num_classes"]) == ({0: 2, 1: 0}, 3)
    with pytest.raises(InputError, match="class_names lacks: cat"):
        ImageFolder(tmp_path, class_names=["dog", "cow"]).prepare_data()


@pytest.mark.parametrize("names", [NUMBERS, [f"class{number}" for number in range(1, 12)]])
def test_an_order_that_could_be_numeric_or_text_must_be_settled(names, tmp_path):
    root, numeric = classes(tmp_path, names, ("train", "test")), dict(enumerate(range(11)))
    data = ImageFolder(root)
    data.setup("validate")
    for use in (data.val_dataloader, data.test_dataloader, lambda: data.expect_foreign_weights(fitting=True)):
        with pytest.raises(InputError, match=r"order.*class_order to numeric.*class_names"):
            use()
    data.setup("fit")
    assert shades(data.test_split) == shades(ImageFolder(root, class_order="numeric").test_split) == numeric
    assert shades(ImageFolder(root, class_names=names).test_split) == numeric
    theirs = torchvision.datasets.ImageFolder(root / "test").class_to_idx
    assert shades(ImageFolder(root, class_order="text").test_split) == dict(enumerate(map(theirs.get, names)))


def test_a_model_with_numbers_for_names_settles_no_other_order(tmp_path):
    with pytest.raises(InputError, match="order"):
        ImageFolder(classes(tmp_path, range(1, 12))).match_classes(NUMBERS)


def test_a_checkpoint_keeps_its_score_whichever_order_the_folders_are_sorted_in(cli, tmp_path):
    for label in range(11):
        for split in ("train", "test"):
            (folder := tmp_path / "photos" / split / str(label)).mkdir(parents=True)
            Image.fromarray(pixels(8, 8, seed=label)).save(folder / "a.png")
    data = ["--data", "ImageFolder", "--data.root", "photos", "--data.held_out", 0, "--data.class_order", "text"]
    linear = ["--model.network.hidden=[]", "--model.learning_rate", 0.02]
    last = cli("fit", "-c", "baseline/fc-mnist", *data, "--trainer.max_epochs", 20, *linear) / "last.ckpt"
    for name in NUMBERS[:2]:
        shutil.rmtree(tmp_path / "photos" / "test" / name)
    shutil.rmtree(tmp_path / "photos" / "train")
    report = Report.load(
        cli("validate", "--ckpt_path", last, "--data.class_order", "null", *QUICK, "--robustness.images", 9)
    )
    assert report.clean_accuracy == 1
