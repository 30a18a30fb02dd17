"""The test split is found as people name and nest it, and what could be read in two ways is refused by name."""

import numpy as np
import pytest

from neurobust import InputError
from neurobust.data import ImageFolder, Npz
from tests.data.folders import shades, write
from tests.miniature import pixels

TRAIN, TEST = {10: 0, 11: 1}, {20: 0, 21: 1}


def pets(root, folder, shade=90):
    return write(write(root, f"{folder}/cat", shade), f"{folder}/dog", shade + 1)


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("train", "testing", ""),
        ("Training", "Testing", "__MACOSX/Training/cat"),
        ("train", "eval", "val/cat val/dog"),
        ("TrainSet", "hold-out", ""),
        ("train_images", "val_images", ""),
        ("train", "test", "valid/cat valid/dog test_blurred/cat test_blurred/dog train_aug/cat train_aug/dog"),
        ("train", "valid", "test/unknown"),
        ("train", "Validation", "test"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("archive/xray/train", "archive/xray/test", "archive/xray/xray/train/cat archive/xray/xray/test/cat"),
        ("dataset/training_set", "dataset/test_set", "dataset/single_prediction"),
        ("Final_Training/Images", "Final_Test/Images", ""),
    ],
)
def test_the_splits_of_a_folder_are_found(train, test, others, tmp_path):
    contents = ImageFolder(write(pets(pets(tmp_path, train, 10), test, 20), others)).contents
    assert (contents.class_names, shades(contents.train), shades(contents.test)) == (["cat", "dog"], TRAIN, TEST)


@pytest.mark.parametrize("test", ["val", "Testing", "download/seg_test/seg_test"])
def test_a_lone_test_folder_is_scored_whole(test, tmp_path):
    assert shades(ImageFolder(pets(tmp_path, test, 20)).test_split) == TEST


def test_tiny_imagenet_is_scored_by_its_annotations(tmp_path):
    write(write(tmp_path, "train/n01/images train/n02/images test/images val/images", 20), "val/images", 21)
    (tmp_path / "val/val_annotations.txt").write_text("21.png\tn01\t0\t0\t7\t7\n20.png\tn02\t0\t0\t7\t7\n")
    for root in (tmp_path, tmp_path / "val"):
        assert shades(ImageFolder(root, test_only=True).test_split) == {21: 0, 20: 1}


@pytest.mark.parametrize(
    "names", ["car plane train", "invalid valid", "bullet_train cat dog test_tube", "car/images train/images"]
)
def test_a_class_may_be_named_like_a_split(names, tmp_path):
    contents = ImageFolder(write(tmp_path, names)).contents
    assert (contents.class_names, contents.test) == ([name.split("/")[0] for name in names.split()], None)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("lernen/cat lernen/dog proben/cat proben/dog", "may be lernen, proben, or cat, dog"),
        ("cat/train cat/test dog/train dog/test", "holds test, train"),
        ("train/cat train/dog unseen/cat unseen/dog", "whether to score 'unseen'"),
        ("train/cat train/dog test1/cat test2/dog", "score 'test1' or 'test2'"),
        ("train/cat train/dog test/cat test/cow", "test has classes that .*train lacks: cow"),
        ("daisy rose flowers/daisy flowers/rose", "flowers holds the classes beside it"),
        ("car plane train/diesel train/steam", "train may be a split, or a class"),
        ("train test1", "test1, train are not sorted"),
    ],
)
def test_an_ambiguous_layout_is_refused_by_name(paths, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ImageFolder(write(tmp_path, paths)).setup("validate")


def test_a_doubt_about_one_split_leaves_the_other_usable(tmp_path):
    data = ImageFolder(pets(pets(pets(tmp_path, "train.X1"), "train.X2"), "val.X", 20))
    assert shades(data.test_split) == TEST
    with pytest.raises(InputError, match=r"train on 'train\.X1' or 'train\.X2'"):
        data.setup("fit")


def test_class_names_say_which_folders_are_classes(tmp_path):
    write(tmp_path, "cat/day cat/night dog/day dog/night")
    assert ImageFolder(tmp_path, class_names=["dog", "cat"]).contents.train.labels.tolist() == [1, 1, 0, 0]


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    pets(tmp_path, "store", 20)
    (tmp_path / "store/cat/up").symlink_to(tmp_path / "store")
    (tmp_path / "photos/test").mkdir(parents=True)
    for name in ("cat", "dog"):
        (tmp_path / "photos/test" / name).symlink_to(tmp_path / "store" / name)
    assert len(ImageFolder(tmp_path / "photos").test_split) == 2


def test_unsplit_pictures_are_all_scored_for_a_model_that_was_not_fitted_on_them(tmp_path):
    root = pets(tmp_path, "photos", 20)
    with pytest.warns(UserWarning, match="only the 1 pictures.*test_only"):
        ImageFolder(root, held_out=1).setup("validate")
    data = ImageFolder(root)
    data.expect_foreign_weights(fitting=False)
    assert shades(data.test_split) == shades(ImageFolder(root, test_only=True).test_split) == TEST
    data.setup("fit")
    assert (shades(data.train_split), data.contents.test) == (TEST, None)


@pytest.mark.parametrize(
    ("root", "message"), [("", "only training images.*no labels for val"), ("train", "only train")]
)
def test_foreign_weights_are_not_scored_on_training_pictures(root, message, tmp_path):
    write(pets(tmp_path, "train"), "val")
    with pytest.raises(InputError, match=message):
        ImageFolder(tmp_path / root).expect_foreign_weights(fitting=False)


def npz(path, keys, **more):
    arrays = pixels(3, 8, 8), [0, 1, 1], pixels(2, 8, 8), [1, 1]
    np.savez(path / "own.npz", **dict(zip(keys.split(), arrays, strict=False)), **more)
    return Npz(path / "own.npz")


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_x train_y val_x val_y",
        "X_train Y_train X_valid y_valid",
        "trainX trainY testX testY",
        "Xtrain ytrain Xtest ytest",
        "train_images train_labels test_images test_labels",
        "training_data training_targets eval_data eval_targets",
        "train_set_x train_set_y test_set_x test_set_y",
        "train train_labels test test_labels",
    ],
)
def test_the_splits_of_an_npz_are_found(keys, tmp_path):
    contents = npz(tmp_path, keys, test_ids=[7, 8], mean=np.zeros((1, 8, 8)), classes=["cat", "dog"]).contents
    assert (len(contents.train), contents.test.labels.tolist(), contents.class_names) == (3, [1, 1], ["cat", "dog"])


@pytest.mark.parametrize("keys", ["x y", "images labels", "data target"])
def test_unsplit_arrays_are_all_scored_for_foreign_weights(keys, tmp_path):
    data = npz(tmp_path, keys)
    assert len(data.train_split) == 3
    data.expect_foreign_weights(fitting=False)
    assert len(data.test_split) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [("train_x train_y unseen_x unseen_y", "score 'unseen'"), ("x_train y_train x_test", "no labels for x_test")],
)
def test_foreign_weights_are_not_scored_on_training_arrays(keys, message, tmp_path):
    data = npz(tmp_path, keys)
    with pytest.raises(InputError, match=message):
        data.expect_foreign_weights(fitting=False)
        data.setup("validate")
