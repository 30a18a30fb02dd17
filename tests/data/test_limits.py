"""What passes a limit is refused from its header or shape. Only what is used is read, and counts."""

import functools
import struct
import zlib
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

import neurobust
from neurobust import InputError
from neurobust.callbacks import Robustness
from neurobust.data import MNIST, ImageFolder, Npz
from neurobust.data.splits import fixed_shuffle
from neurobust.networks import FCnet
from tests.data.folders import shades, write
from tests.miniature import Linear, pixels, record_of, write_mnist


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"test_x": ((4, 1025, 8, 3), "u1")}, "limit of 1024 pixels a side"),
        ({"test_x": ((10**9, 8, 8), "u1")}, "limit of 10,000,000 images"),
        ({"test_y": ((10**12,), "i8")}, "40 images for 1000000000000 labels"),
        ({"class_names": ((10**9,), "U0")}, "up to 100,000 strings"),
        ({}, "test_y is too short"),
    ],
)
def test_an_npz_is_judged_by_its_headers(claims, message, tmp_path):
    with ZipFile(tmp_path / "own.npz", "w") as archive:
        for key, (shape, dtype) in {"test_x": ((40, 8, 8), "u1"), "test_y": ((40,), "i8"), **claims}.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=f"own.npz.*{message}"):
        Npz(tmp_path / "own.npz").prepare_data()


def test_an_idx_file_is_judged_by_its_header(tmp_path):
    write_mnist(tmp_path)
    (tmp_path / "MNIST/raw/t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**31, 28, 28))
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte.*limit of 10,000,000 images"):
        MNIST(tmp_path).prepare_data()


@pytest.fixture
def picture(tmp_path):
    """The first picture of a folder whose three others are empty files."""
    for name in ("a/1.png", "a/2.png", "b/3.png", "b/4.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    Image.new("L", (8, 8)).save(tmp_path / "a/1.png")
    return tmp_path / "a/1.png"


@pytest.mark.parametrize(("side", "size", "limit"), [(1025, None, "1024"), (9000, 8, "80,000,000"), (10**5, 8, "")])
def test_a_picture_is_judged_by_its_header(side, size, limit, picture, tmp_path):
    raw = bytearray(picture.read_bytes())
    raw[16:24] = struct.pack(">II", side, side)
    raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
    picture.write_bytes(raw)
    with pytest.raises(InputError, match=rf"1\.png.* limit (of|is) {limit}"):
        ImageFolder(tmp_path, size=size).setup("fit")


def test_a_folder_is_counted_before_it_is_decoded(picture, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="size is 1025"):
        ImageFolder(tmp_path, size=1025)
    monkeypatch.setattr("neurobust.data.images.MAX_BYTES", 700)
    with pytest.raises(InputError, match="4 images of 3 x 8 x 8 pass the limit"):
        ImageFolder(tmp_path).setup("fit")
    monkeypatch.setattr("neurobust.data.images.MAX_IMAGES", 3)
    with pytest.raises(InputError, match="limit of 3 images"):
        ImageFolder(tmp_path).setup("fit")


@pytest.mark.parametrize(("shape", "limit"), [((10**7, 3, 32, 32), "16 GiB"), ((10**4, 3, 4000, 4000), "1024 pixels")])
def test_evaluate_refuses_before_it_copies(shape, limit):
    with pytest.raises(InputError, match=f"limit of {limit}"):
        neurobust.evaluate(Linear(), np.broadcast_to(np.float32(0), shape), [0])


@pytest.fixture(params=[ImageFolder, Npz])
def lopsided(request, tmp_path, monkeypatch):
    """40 training images, each of its own shade, that pass the limit, and 2 test images that do not."""
    monkeypatch.setattr("neurobust.data.images.MAX_BYTES", 20 * 64)
    monkeypatch.setattr("neurobust.data.npy._CHUNK", 3 * 64)
    if request.param is Npz:
        images, labels = np.arange(40, dtype=np.uint8).repeat(64).reshape(40, 8, 8), np.arange(40) // 20
        np.savez_compressed(tmp_path / "own.npz", x_train=images, y_train=labels, x_val=images[19:21], y_val=[0, 1])
        return functools.partial(Npz, tmp_path / "own.npz")
    for shade in range(40):
        write(tmp_path, f"train/{shade // 20}/{shade:02}" + f" val/{shade // 20}" * (shade in (19, 20)), shade)
    return functools.partial(ImageFolder, tmp_path, greyscale=True)


def test_only_the_images_that_a_stage_uses_count(lopsided):
    data = lopsided()
    data.prepare_data()
    data.setup("validate")
    assert data.shape_settings() == {"image_shape": [1, 8, 8], "in_channels": 1, "num_classes": 2}
    assert (data.name_of(data.val_dataloader().dataset), data.name_of(object())) == ("test", None)
    assert (shades(data.test_split), len(data.contents.train), len(data.held_out_split)) == ({19: 0, 20: 1}, 40, 4)
    with pytest.raises(InputError, match="36 images of 1 x 8 x 8 pass the limit"):
        data.setup("fit")
    data = lopsided(train_images=15)
    data.setup("fit")
    rows = fixed_shuffle(40)[4:19].tolist()
    assert list(shades(data.train_split).items()) == [(row, row // 20) for row in rows]


@pytest.mark.parametrize(
    ("limits", "count"), [({"_POOL_BYTES": 9 * 64}, 9), ({"_WHOLE_POOL": 8, "_POOL_IMAGES": 7}, 7)]
)
def test_the_pool_of_a_large_set_is_a_fixed_sample_of_it(limits, count, lopsided, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(f"neurobust.data.module.{name}", value)
    assert lopsided().pool()[:, 0, 0, 0].tolist() == sorted(fixed_shuffle(40)[:count].tolist())


def test_the_pool_of_a_set_like_mnist_is_all_of_it_in_order(tmp_path):
    images = pixels(60_000, 2, 2)
    np.savez(tmp_path / "own.npz", train_x=images, train_y=np.arange(60_000) % 2)
    assert np.array_equal(Npz(tmp_path / "own.npz").pool()[:, 0], images)
    assert ImageFolder(write(tmp_path, "test/a test/b")).pool() is None


def test_training_pictures_cannot_stop_a_validation(tmp_path):
    write(write(tmp_path, "test/a test/b"), "train/a train/b", shade=7, side=1025)
    (tmp_path / "train/a/0.png").touch()
    data = ImageFolder(tmp_path)
    data.setup("validate")
    with pytest.warns(UserWarning, match=r"1 training pictures are left out.*0\.png"):
        assert (data.pool().shape, data.pool().unique().tolist()) == ((2, 3, 8, 8), [7])


def test_a_small_test_split_is_attacked_beside_training_images_that_pass_the_limit(
    lopsided, trainer, tmp_path, monkeypatch
):
    monkeypatch.setattr("neurobust.data.module._POOL_BYTES", 4 * 64)
    model, robustness = neurobust.Classifier(FCnet((1, 8, 8), 2)), Robustness("pgd", effort=0.01)
    trainer(callbacks=[robustness], inference_mode=False).validate(model, datamodule=lopsided(), verbose=False)
    record = record_of(tmp_path)
    assert (record["data"]["images"], record["data"]["split"], record["unlabelled"]) == (2, "test", 4)
