"""Writes folders of plain grey pictures, whose shade tells which picture was read."""

from PIL import Image


def write(root, paths, shade=0, side=8):
    """A picture in each of the folders, which are parted by spaces."""
    for path in paths.split():
        (root / path).mkdir(parents=True, exist_ok=True)
        Image.new("L", (side, side), shade).save(root / path / f"{shade}.png")
    return root


def shades(split):
    """The label of each shade."""
    return dict(zip(split.images[:, 0, 0, 0].tolist(), split.labels.tolist(), strict=True))
