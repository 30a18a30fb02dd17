"""Each picture gets the label that the model has for its class."""

import numpy as np
import pytest

from neurobust import InputError
from neurobust.data import ImageFolder, Npz
from tests.data.folders import shades, write
from tests.miniature import pixels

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
        (["0", "1"], ["dog", "cat", "cow"], [0, 1]),
        (["cat", "dog"], ["0", "1"], [0, 1]),
    ],
)
def test_classes_are_matched_by_name(folders, model, labels, tmp_path):
    data = ImageFolder(classes(tmp_path, folders, ("train", "test")), held_out=0)
    data.setup("validate")
    assert len(data.train_split) == len(folders)
    for _ in range(2):
        data.match_classes(model)
        assert shades(data.test_split) == shades(data.train_split) == dict(enumerate(labels))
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
