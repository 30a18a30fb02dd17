"""MNIST, CIFAR and CIFAR-C, in the files and folders that their makers publish and torchvision uses."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from neurobust.data.download import Download, fetch, unpack
from neurobust.data.formats import read_idx, read_pickle, reading
from neurobust.data.module import ImageData
from neurobust.data.splits import Contents, Split
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, one_of, recorded

_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz"

# The fifteen that the published mean is taken over, and the four extras.
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = (1, 2, 3, 4, 5)


def _split(images: np.ndarray, labels: np.ndarray | Sequence[int], source: Path) -> Split:
    if len(images) != len(labels):
        raise InputError(f"{source} has {len(images)} images for {len(labels)} labels.")
    return Split(
        torch.from_numpy(np.require(images, requirements=["C", "W"])), torch.from_numpy(np.array(labels, np.int64))
    )


class MNIST(ImageData):
    """MNIST (LeCun, Cortes and Burges), under `root/MNIST/raw`, gzipped or not."""

    published_as = "MNIST"
    usual_eps: ClassVar[Mapping[str, float]] = {"linf": 0.1, "l2": 1.5, "l1": 10.0}
    downloads: ClassVar[Sequence[Download]] = (
        Download(f"{_MNIST_URL}/train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        Download(f"{_MNIST_URL}/train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        Download(f"{_MNIST_URL}/t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        Download(f"{_MNIST_URL}/t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    )

    def read(self) -> Contents:
        folder = self.root / "MNIST" / "raw"
        unzipped = {download: (folder / download.name).with_suffix("") for download in self.downloads}
        fetch("MNIST", [download for download, path in unzipped.items() if not path.is_file()], folder)
        paths = [path if path.is_file() else path.with_suffix(".gz") for path in unzipped.values()]
        arrays = [read_idx(path, 3 if "images" in path.name else 1) for path in paths]
        train, test = (_split(images[:, None], labels, folder) for images, labels in (arrays[:2], arrays[2:]))
        return Contents(train, test, list("0123456789"))


class CIFAR10(ImageData):
    """CIFAR-10 (Krizhevsky), as `root/cifar-10-batches-py` or the archive that holds it."""

    published_as = "CIFAR-10"
    archive = Download(f"{_CIFAR_URL}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a")
    folder = "cifar-10-batches-py"
    train_files: Sequence[str] = tuple(f"data_batch_{number}" for number in range(1, 6))
    test_file, meta_file = "test_batch", "batches.meta"
    labels_key, names_key = "labels", "label_names"

    def read(self) -> Contents:
        folder = self.root / self.folder
        unpack(self.title, self.archive, folder, [*self.train_files, self.test_file, self.meta_file])
        with reading(folder / self.meta_file):
            names = read_pickle(folder / self.meta_file)[self.names_key]
        return Contents(self._batches(self.train_files), self._batches([self.test_file]), names)

    def _batches(self, names: Sequence[str]) -> Split:
        parts = []
        for path in (self.root / self.folder / name for name in names):
            with reading(path):
                batch = read_pickle(path)
                parts.append(_split(batch["data"].reshape(-1, 3, 32, 32), batch[self.labels_key], path))
        return Split(torch.cat([part.images for part in parts]), torch.cat([part.labels for part in parts]))


class CIFAR100(CIFAR10):
    """CIFAR-100 (Krizhevsky) with its fine labels, as `root/cifar-100-python` or the archive that holds it."""

    published_as = "CIFAR-100"
    archive = Download(f"{_CIFAR_URL}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85")
    folder = "cifar-100-python"
    train_files = ("train",)
    test_file, meta_file = "test", "meta"
    labels_key, names_key = "fine_labels", "fine_label_names"


class CIFAR10C(ImageData):
    """CIFAR-10-C (Hendrycks and Dietterich), as `root/CIFAR-10-C` or the archive that holds it. Test images only.

    Args:
        root: The folder that holds it.
        batch_size: Images in a batch, on each device.
        kinds: The corruptions to use. The default is the fifteen of the published mean.
        severities: The severities to use, from 1 to 5.
        images_each: Use only the first this many images of each kind and severity.
    """

    published_as = "CIFAR-10-C"
    archive = Download("https://zenodo.org/records/2535967/files/CIFAR-10-C.tar", "56bf5dcef84df0e2308c6dcbcbbd8499")
    class_names: Sequence[str] = tuple("airplane automobile bird cat deer dog frog horse ship truck".split())  # noqa: SIM905

    @recorded
    def __init__(
        self,
        root: str | Path = "data",
        batch_size: int = 128,
        kinds: Sequence[str] = CORRUPTIONS,
        severities: Sequence[int] = SEVERITIES,
        images_each: int | None = None,
    ) -> None:
        super().__init__(root, batch_size)
        at_least(1, images_each=images_each)
        for corruption in kinds:
            one_of(CORRUPTIONS + EXTRA_CORRUPTIONS, kinds=corruption)
        if not kinds or not severities or not set(severities) <= set(SEVERITIES):
            raise InputError("Give at least one corruption and one severity, with severities from 1 to 5.")
        self.kinds, self.severities, self.images_each = kinds, severities, images_each

    def fetch(self) -> Path:
        """Downloads and unpacks what is missing, and returns the folder."""
        folder = self.root / self.title
        unpack(self.title, self.archive, folder, [f"{name}.npy" for name in ("labels", *self.kinds)])
        return folder

    def check(self) -> None:
        """Fetches what is missing, and refuses a damaged file from its header and size. It reads no pixels."""
        self._mapped()

    def parts(self) -> Iterator[tuple[str, int, Split]]:
        """Each corruption at each severity, read one at a time."""
        labels, arrays = self._mapped()
        for corruption in self.kinds:
            images = arrays.pop(0).reshape(*labels.shape, 32, 32, 3).transpose(0, 1, 4, 2, 3)
            for severity in self.severities:
                chosen = severity - 1, slice(self.images_each)
                yield corruption, severity, _split(images[chosen], labels[chosen], self.root)

    def _mapped(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The labels by severity, and each kind's images. NumPy does not map a file that is too short."""
        folder, arrays = self.fetch(), []
        with reading(folder / "labels.npy"):
            labels = np.load(folder / "labels.npy").reshape(len(SEVERITIES), -1)
            if not labels.size or not np.isin(labels, range(len(self.class_names))).all():
                raise ValueError(f"its labels are not from 0 to {len(self.class_names) - 1}")
        for path in (folder / f"{corruption}.npy" for corruption in self.kinds):
            with reading(path):
                arrays.append(images := np.load(path, mmap_mode="r"))
                if (images.dtype, images.shape) != (np.uint8, expected := (labels.size, 32, 32, 3)):
                    raise ValueError(f"it is {images.dtype} of shape {images.shape}, not uint8 of shape {expected}")
        return labels, arrays

    def read(self) -> Contents:
        parts = [split for _, _, split in self.parts()]
        # Image by image, so that any first so many hold every corruption and severity.
        images = torch.stack([part.images for part in parts], 1).flatten(0, 1)
        labels = torch.stack([part.labels for part in parts], 1).flatten()
        return Contents(None, Split(images, labels), self.class_names)


class CIFAR100C(CIFAR10C):
    """CIFAR-100-C (Hendrycks and Dietterich), as `root/CIFAR-100-C` or the archive that holds it. Test images only."""

    published_as = "CIFAR-100-C"
    archive = Download("https://zenodo.org/records/3555552/files/CIFAR-100-C.tar", "11f0ed0f1191edbf9fa23466ae6021d3")
    class_names = tuple(str(label) for label in range(100))
