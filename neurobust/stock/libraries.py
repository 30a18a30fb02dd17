"""What timm, torchvision and transformers say about their models. Each is imported only when it is needed."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from PIL import Image
from torch import Tensor, nn

from neurobust.data.pictures import Prepare
from neurobust.errors import InputError


@dataclass(frozen=True)
class Classes:
    """A name for each logit, and what else a folder of that class may be called."""

    names: Sequence[str]
    synonyms: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Declared:
    """What a model's publisher says of its input and output. `origin` is where that stands.

    Attributes:
        retrained: Its last layer is not the published one, so it may have been trained on other input too.
    """

    origin: str
    mean: Sequence[float]
    std: Sequence[float]
    prepare: Prepare
    classes: Classes
    retrained: bool = False


def library_of(module: nn.Module) -> str | None:
    """The library whose whole model this is. A subclass with a `forward` of its own is not theirs."""
    home = str(getattr(getattr(type(module), "forward", None), "__module__", ""))
    if hasattr(module, "pretrained_cfg") and home.startswith(("timm.", "torch.nn.")):
        return "timm"
    if home.startswith("transformers.") and getattr(module, "main_input_name", None) == "pixel_values":
        return "transformers"
    heads = ("fc", "classifier", "heads", "head")  # its blocks have none
    return "torchvision" if home.startswith("torchvision.models.") and any(hasattr(module, h) for h in heads) else None


def declared_by(model: Any) -> Declared | None:
    """None for torchvision, whose models do not know their weights, and where no image processor can be found."""
    if library_of(model) == "timm":
        return _of_timm(model)
    if library_of(model) == "transformers" and model.name_or_path:
        try:
            return _of_transformers(model, model.name_or_path)
        except (OSError, ValueError):
            return None
    return None


def open_model(name: str, pretrained: bool) -> tuple[nn.Module, Declared]:
    """`timm/NAME`, `torchvision/NAME`, `torchvision/NAME.WEIGHTS`, or else a repository or folder of transformers."""
    owner, _, rest = name.partition("/")
    extra = owner if owner in ("timm", "torchvision") else "transformers"
    try:
        library = import_module(extra)
        import_module("timm")  # it knows ImageNet's WordNet ids
    except ImportError as error:
        raise InputError(f'{name} needs {error.name}. From neurobust\'s folder: pip install ".[{extra}]"') from error
    try:
        if extra == "timm":
            model = library.create_model(rest, pretrained)
            return model, _of_timm(model)
        if extra == "torchvision":
            architecture, _, tag = rest.partition(".")
            weights = library.models.get_model_weights(architecture)[tag.upper() or "DEFAULT"]
            declared = _of_torchvision(weights)
            return library.models.get_model(architecture, weights=weights if pretrained else None), declared
        auto = library.AutoModelForImageClassification
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not pretrained:
            model = auto.from_config(config, trust_remote_code=False)
            return model, _of_transformers(model, name)
        model, loading = auto.from_pretrained(name, config=config, trust_remote_code=False, output_loading_info=True)
        if loading["missing_keys"]:
            raise ValueError(f"it has no weights for {min(loading['missing_keys'])}, and so is no trained classifier")
        return model, _of_transformers(model, name)
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise InputError(f"{extra} cannot open {name}: {str(error).strip().splitlines()[0]}") from error


def _of_timm(model: Any) -> Declared:
    data, published = import_module("timm.data"), model.pretrained_cfg
    config = data.resolve_model_data_config(model)
    names = published.get("label_names") or ()
    names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
    if len(names) != model.num_classes:
        names = _imagenet()[1] if model.num_classes == published.get("num_classes") == 1000 else ()
    classes = _classes(names or [str(label) for label in range(model.num_classes)])
    prepare = data.create_transform(**config, normalize=False)
    return Declared(
        "its pretrained_cfg",
        config["mean"],
        config["std"],
        prepare,
        classes,
        model.num_classes != published.get("num_classes"),
    )


def _of_torchvision(weights: Any) -> Declared:
    preset, steps = weights.transforms(), import_module("torchvision.transforms")
    if not hasattr(preset, "crop_size") or len(preset.crop_size) != 1:
        raise ValueError("it is no classifier of images")
    scale = steps.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias)
    prepare = steps.Compose([scale, steps.CenterCrop(preset.crop_size), steps.PILToTensor()])
    return Declared(str(weights), preset.mean, preset.std, prepare, _classes(weights.meta["categories"]))


def _of_transformers(model: Any, name: str) -> Declared:
    processor = import_module("transformers").AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if getattr(processor, "do_flip_channel_order", False) or getattr(processor, "rescale_offset", False):
        raise ValueError("its image processor does more to the values than a mean and a std can say")
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else ([0.0], [1.0])
    if getattr(processor, "include_top", False):  # EfficientNet's divides twice
        std = [each**2 for each in std]
    mean, std = ([each / scale for each in values] for values in (mean, std))
    names = [model.config.id2label[label] for label in range(model.config.num_labels)]
    return Declared("its image processor", mean, std, partial(_processed, processor), _classes(names))


def _processed(processor: Any, picture: Image.Image) -> Tensor:
    steps = {name: False for name in ("do_rescale", "do_normalize", "include_top") if hasattr(processor, name)}
    pixels = processor(picture, **steps, return_tensors="pt")
    return pixels["pixel_values"][0].float().round().clamp(0, 255).byte()


def _imagenet() -> tuple[list[str], list[str]]:
    """The WordNet id of each of the 1,000 classes, and its words."""
    known = import_module("timm.data").ImageNetInfo()
    return known.label_names(), known.label_descriptions()


def _classes(descriptions: Sequence[str]) -> Classes:
    """`tench, Tinca tinca` is called tench. It also answers to the rest, to its number and to its WordNet id."""
    synonyms = [[str(label), text, *text.split(", ")] for label, text in enumerate(descriptions)]
    if len(descriptions) == 1000 and descriptions[0].startswith("tench") and "timm" in sys.modules:
        synonyms = [[*own, key, text, *text.split(", ")] for own, key, text in zip(synonyms, *_imagenet(), strict=True)]
    return Classes([text.split(", ")[0] for text in descriptions], synonyms)
