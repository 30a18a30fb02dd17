"""What passes a limit is refused from its header or shape. No input here holds the pixels that it claims."""

import struct
import zlib
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

import neurobust
from neurobust import InputError
from neurobust.data import MNIST, ImageFolder, Npz, pictures
from tests.miniature import Linear, write_mnist


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"test_x": ((4, 1025, 8, 3), "u1")}, "limit of 1024 pixels a side"),
        ({"test_x": ((10**9, 8, 8), "u1")}, "limit of 10,000,000 images"),
        ({"test_x": ((10**6, 3, 64, 64), "f4")}, "limit of 16 GiB"),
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
        ImageFolder(tmp_path, size=size).prepare_data()


def test_a_folder_is_counted_before_it_is_decoded(picture, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="size is 1025"):
        ImageFolder(tmp_path, size=1025)
    monkeypatch.setattr("neurobust.data.images.MAX_BYTES", 700)
    with pytest.raises(InputError, match="4 images of 3 x 8 x 8 pass the limit"):
        ImageFolder(tmp_path).prepare_data()
    monkeypatch.setattr(pictures, "MAX_IMAGES", 3)
    with pytest.raises(InputError, match="limit of 3 images"):
        ImageFolder(tmp_path).prepare_data()


@pytest.mark.parametrize(("shape", "limit"), [((10**7, 3, 32, 32), "16 GiB"), ((10**4, 3, 4000, 4000), "1024 pixels")])
def test_evaluate_refuses_before_it_copies(shape, limit):
    with pytest.raises(InputError, match=f"limit of {limit}"):
        neurobust.evaluate(Linear(), np.broadcast_to(np.float32(0), shape), [0])
