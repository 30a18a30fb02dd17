import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import ExifTags, Image
from torch.testing import assert_close

from neurobust import InputError
from neurobust.assets import MNIST_SAMPLE
from neurobust.data import CIFAR10, CIFAR10C, CIFAR100, CIFAR100C, MNIST, ImageFolder, Npz
from neurobust.data.formats import read_pickle, reading
from tests import miniature


def test_mnist_is_read_as_torchvision_reads_it(data_root, tmp_path):
    (tmp_path / "images").write_bytes(miniature.idx(miniature.pixels(40, 28, 28, seed=40)))
    train = MNIST(data_root).contents.train
    assert_close(train.images[:, 0], torchvision.datasets.mnist.read_image_file(str(tmp_path / "images")))
    assert train.labels.tolist() == [n % 10 for n in range(40)]


@pytest.mark.parametrize(("ours", "peer"), [(CIFAR10, "CIFAR10"), (CIFAR100, "CIFAR100")])
def test_cifar_is_read_as_torchvision_reads_it(ours, peer, data_root, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    contents, peer = ours(data_root).contents, getattr(torchvision.datasets, peer)
    assert (ours.archive.url, ours.archive.md5) == (peer.url, peer.tgz_md5)
    for split, theirs in ((contents.train, peer(data_root)), (contents.test, peer(data_root, train=False))):
        assert np.array_equal(split.images.permute(0, 2, 3, 1), theirs.data)
        assert (split.labels.tolist(), contents.class_names) == (theirs.targets, theirs.classes)


def test_mnist_checksums_are_torchvisions():
    assert [(each.name, each.md5) for each in MNIST.downloads] == torchvision.datasets.MNIST.resources


@pytest.mark.parametrize("cls", [CIFAR10C, CIFAR100C])
def test_corrupted_sets_are_cut_by_kind_and_severity(cls, data_root):
    ((kind, severity, split),) = cls(data_root, kinds=["shot_noise"], severities=[2], images_each=2).parts()
    assert (kind, severity, split.labels.tolist()) == ("shot_noise", 2, [0, 1])
    assert np.array_equal(split.images.permute(0, 2, 3, 1), miniature.pixels(15, 32, 32, 3, seed=1)[3:5])
    assert len(cls(data_root).contents.test) == 15 * 5 * 3


def test_fit_never_sees_the_test_set_and_holds_out_the_same_images(data_root):
    def images_of(loader):
        return {image.numpy().tobytes() for batch, _ in loader for image in batch}

    data = CIFAR10(data_root, batch_size=5, held_out=10)
    data.setup("fit")
    train, held_out = images_of(data.train_dataloader()), images_of(data.val_dataloader())
    data.setup("validate")
    test = images_of(data.val_dataloader())
    assert (len(train), len(held_out), len(test), len(train | held_out | test)) == (30, 10, 8, 48)
    torch.manual_seed(9)
    assert images_of(CIFAR10(data_root, held_out=10, train_images=7).val_dataloader()) == held_out
    images, labels = next(iter(data.train_dataloader()))
    assert (images.dtype, images.max(), labels.dtype) == (torch.float32, 1, torch.int64)
    assert data.train_split.images.dtype == torch.uint8


@pytest.mark.parametrize(
    ("cls", "file"),
    [(MNIST, "t10k-labels-idx1-ubyte.gz"), (CIFAR100, "cifar-100-python.tar.gz"), (CIFAR10C, "CIFAR-10-C.tar")],
)
def test_offline_the_message_names_the_files_and_their_place(cls, file, tmp_path, offline):
    with pytest.raises(InputError, match=rf"(?s)put these files in {tmp_path}/none.*{file}"):
        cls(tmp_path / "none").prepare_data()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (MNIST, "MNIST/raw/train-images-idx3-ubyte.gz"),
        (MNIST, "MNIST/raw/t10k-labels-idx1-ubyte"),
        (CIFAR10, "cifar-10-batches-py/data_batch_2"),
        (CIFAR10C, "CIFAR-10-C/fog.npy"),
    ],
)
def test_a_truncated_file_is_named(cls, name, data_root, tmp_path):
    root = Path(shutil.copytree(data_root, tmp_path / "copy"))
    (root / name).write_bytes((root / name).read_bytes()[:-5])
    with pytest.raises(InputError, match=name):
        cls(root).prepare_data()


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("fog", np.zeros((10, 32, 32, 3), np.uint8)),
        ("fog", np.zeros((15, 3, 32, 32), np.uint8)),
        ("fog", np.zeros((15, 32, 32, 3))),
        ("fog", None),
        ("labels", np.arange(15)),
    ],
)
def test_a_corrupted_set_is_checked_in_the_files_that_it_needs(name, array, tmp_path):
    miniature.write_corrupted(tmp_path, "CIFAR-10-C")
    CIFAR10C(tmp_path).check()
    path = tmp_path / "CIFAR-10-C" / f"{name}.npy"
    path.write_bytes(path.read_bytes()[:-1]) if array is None else np.save(path, array)
    with pytest.raises(InputError, match=f"{name}.npy is damaged"):
        CIFAR10C(tmp_path).check()
    if name == "fog":
        CIFAR10C(tmp_path, kinds=["snow"]).check()


class Calls:
    """Unpickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_cifar_file_cannot_run_code(data_root, tmp_path):
    root = Path(shutil.copytree(data_root, tmp_path / "copy"))
    (root / CIFAR10.folder / "test_batch").write_bytes(pickle.dumps(Calls(os.mkdir, str(tmp_path / "ran"))))
    with pytest.raises(InputError, match="test_batch"):
        CIFAR10(root).prepare_data()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_gives_arrays_of_numbers_and_never_of_objects(protocol, tmp_path):
    arrays = {"data": np.asfortranarray(PIXELS), "labels": LABELS.astype(">i4")}
    (tmp_path / "batch").write_bytes(pickle.dumps(arrays, protocol))
    np.testing.assert_equal(read_pickle(tmp_path / "batch"), arrays)
    for objects in (LABELS.astype(object), Calls(np.ndarray, (1,), "O", bytes(8))):
        (tmp_path / "batch").write_bytes(pickle.dumps({"data": objects}, protocol))
        with pytest.raises(InputError, match="batch is damaged"), reading(tmp_path / "batch"):
            read_pickle(tmp_path / "batch")


def test_an_npz_cannot_run_code(tmp_path):
    trap = np.array([Calls(os.mkdir, str(tmp_path / "ran"))] * 6)
    for key in ("train_x", "train_y", "class_names"):
        np.savez(tmp_path / "own.npz", **{"train_x": PIXELS, "train_y": LABELS, key: trap})
        with pytest.raises(InputError, match=f"own.npz: {key}"):
            Npz(tmp_path / "own.npz").setup("fit")
    assert not (tmp_path / "ran").exists()


PIXELS, LABELS = miniature.pixels(6, 3, 8, 9), np.arange(6) % 3


CHANNELS_LAST = PIXELS.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    "images",
    [PIXELS, CHANNELS_LAST, np.asfortranarray(CHANNELS_LAST), PIXELS / 255, PIXELS * 1.0, PIXELS.astype(">i8")],
)
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS], np.eye(4)[LABELS] > 0])
def test_every_usual_npz_layout_gives_the_same_batches(images, labels, tmp_path):
    np.savez(tmp_path / "own.npz", train_x=images, train_y=labels)
    assert_close(Npz(tmp_path / "own.npz").contents.train[:], (torch.tensor(PIXELS) / 255, torch.tensor(LABELS)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, "It holds: a, b"),
        ({"train_x": PIXELS + 0.5, "train_y": LABELS}, "floats from 0 to 1"),
        ({"train_x": PIXELS, "train_y": LABELS[:5]}, "6 images for 5 labels"),
        ({"train_x": PIXELS * np.nan, "train_y": LABELS}, "from nan"),
        ({"train_x": PIXELS, "train_y": LABELS / 2}, "whole number"),
        ({"train_x": PIXELS, "train_labels": LABELS, "train_targets": LABELS}, "Keep one"),
        ({"train_x": PIXELS, "train_y": LABELS - 1}, "whole number"),
        ({"train_x": PIXELS, "train_y": np.ones((6, 3))}, "whole number"),
        ({"train_x": PIXELS[..., :3], "train_y": LABELS}, "does not tell NCHW from NHWC"),
        ({"train_x": PIXELS.astype(complex), "train_y": LABELS}, "is complex128"),
    ],
)
def test_a_bad_npz_gets_its_cause(arrays, message, tmp_path):
    np.savez(tmp_path / "own.npz", **arrays)
    with pytest.raises(InputError, match=message):
        Npz(tmp_path / "own.npz").setup("fit")


def test_class_names_may_be_bytes_and_a_cut_npz_is_named(tmp_path):
    path = tmp_path / "own.npz"
    np.savez_compressed(path, test_x=PIXELS, test_y=LABELS, class_names=[b"a", b"b", "é".encode()])
    assert Npz(path).contents.class_names == ["a", "b", "é"]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"own\.npz is damaged"):
        Npz(path).prepare_data()


def test_an_image_folder_is_read_as_people_keep_it(tmp_path):
    files = {
        "train/café au lait/a.PNG": Image.new("RGBA", (10, 14), (9, 9, 9, 255)),
        "train/café au lait/deeper/b.bmp": Image.new("L", (8, 8), 9),
        "train/tea/c.png": Image.new("I;16", (20, 8), 200 * 257),
        "train/.ipynb_checkpoints/c.png": Image.new("L", (8, 8)),
        "train/tea/@eaDir/c.png/thumbnail.jpg": Image.new("L", (8, 8)),
        "train/$RECYCLE.BIN/c.png": Image.new("L", (8, 8)),
        "Test/tea/d.JPG": Image.new("L", (8, 8), 200),
    }
    for name, picture in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / name)
    for stray in (".DS_Store", "train/notes.txt", "train/tea/._c.png", "train/tea/Thumbs.db", "train/desktop.ini"):
        (tmp_path / stray).write_text("not a picture")
    with pytest.raises(InputError, match=r"data\.size"):
        ImageFolder(tmp_path).setup("fit")
    contents = ImageFolder(tmp_path, size=8).contents
    assert contents.class_names == ["café au lait", "tea"]
    assert contents.train.images.shape == (3, 3, 8, 8)
    assert [image.unique().tolist() for image in contents.train.images] == [[9], [9], [200]]
    assert (contents.train.labels.tolist(), contents.test.labels.tolist()) == ([0, 0, 1], [1])


def two_classes(folder):
    for name in ("cat", "dog"):
        (folder / name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(folder / name / "z.png")
    return folder


@pytest.mark.filterwarnings("error")
def test_every_kind_of_picture_keeps_its_colour_and_stands_upright(tmp_path):
    folder, red = two_classes(tmp_path) / "cat", Image.new("RGBA", (8, 8), (200, 0, 0, 255))
    red.convert("P").save(folder / "a.png")
    red.convert("CMYK").save(folder / "b.tif")
    (folder / "c.pgm").write_bytes(b"P5 8 8 65535 " + bytes([200]) * 128)
    upright, exif = miniature.pixels(8, 8, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(folder / "d.png", exif=exif)
    images = ImageFolder(tmp_path).contents.train.images
    assert images[:3, :, 0, 0].tolist() == [[200, 0, 0], [200, 0, 0], [200, 200, 200]]
    assert np.array_equal(images[3].permute(1, 2, 0), upright)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("greyscale", [False, True])
@pytest.mark.parametrize(
    ("mode", "ink", "options", "shade"),
    [
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("RGBA", (0, 0, 0, 55), {}, 200),
        ("LA", (0, 55), {}, 200),
        ("P", (0, 0, 0), {"transparency": bytes([55])}, 200),
        ("P", (0, 0, 0), {"transparency": 0}, 255),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}, 255),
        ("L", 9, {"transparency": 9}, 255),
        ("L", 9, {"transparency": 8}, 9),
        ("I;16", 900, {"transparency": 900}, 255),
    ],
)
def test_a_transparent_picture_looks_as_it_does_on_white(mode, ink, options, shade, greyscale, tmp_path):
    Image.new(mode, (8, 8), ink).save(two_classes(tmp_path) / "cat" / "a.png", **options)
    assert ImageFolder(tmp_path, greyscale=greyscale).contents.train.images[0].unique().tolist() == [shade]


def test_a_cut_picture_is_named_and_postscript_is_not_opened(tmp_path):
    path = two_classes(tmp_path) / "dog" / "a.png"
    Image.fromarray(miniature.pixels(8, 8)).save(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"a\.png is damaged"):
        ImageFolder(tmp_path).setup("fit")
    Image.new("L", (8, 8)).save(path, "EPS")
    with pytest.raises(InputError, match="cannot identify image file"):
        ImageFolder(tmp_path).setup("fit")


@pytest.mark.parametrize(
    ("name", "message"),
    [("cow/notes.txt", "no pictures in cow"), ("cat/a.HEIC", r"a\.HEIC"), ("a.png", r"in no class.*a\.png")],
)
def test_pictures_that_may_be_missing_get_a_warning(name, message, tmp_path):
    (two_classes(tmp_path) / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.warns(UserWarning, match=message):
        assert len(ImageFolder(tmp_path).contents.train) == 2


def test_the_bundled_sample_is_small():
    assert MNIST_SAMPLE.stat().st_size < 2_000_000
