"""The baseline's augmentation: torchvision's transforms, one PIL image at a time."""

from collections.abc import Callable

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms as T

_CROP, _JITTER = T.RandomResizedCrop(32, (0.2, 1)), T.ColorJitter(0.4, 0.4, 0.4, 0.1)
_VIEW = T.Compose(
    [_CROP, T.RandomHorizontalFlip(), T.RandomApply([_JITTER], 0.8), T.RandomGrayscale(0.2), T.ToTensor()]
)
_PLAIN_VIEW = T.Compose([T.Resize(36, T.InterpolationMode.BICUBIC), T.CenterCrop(32), T.ToTensor()])

finetuning = T.Compose([T.RandomHorizontalFlip(), _CROP, _JITTER, T.AugMix(), T.ToTensor()])


def pretraining(image: Image.Image) -> tuple[Tensor, Tensor, Tensor]:
    return _VIEW(image), _VIEW(image), _PLAIN_VIEW(image)


class PlainImages(Dataset):
    """uint8 NCHW images, served as torchvision's CIFAR10 serves its own."""

    def __init__(self, images: Tensor, labels: Tensor, transform: Callable[[Image.Image], object]) -> None:
        self.images, self.labels, self.transform = images.permute(0, 2, 3, 1).contiguous().numpy(), labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[object, Tensor]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]
