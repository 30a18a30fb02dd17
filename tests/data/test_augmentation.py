"""Each batched operation against torchvision with the same parameters, and each draw against torchvision's draws."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import InterpolationMode, autoaugment
from torchvision.transforms import functional as reference

from neurobust.data.augmentation import Augmentation, augmix, colour, geometry, plain_view, tone
from neurobust.data.augmentation.chains import SKIP

CPU = torch.device("cpu")
EVERYTHING = Augmentation(0.2, 2, True, 0.8, 0.2, True, 0.04)
AUGMIX_NAMES = {
    geometry.shear_x: "ShearX",
    geometry.shear_y: "ShearY",
    geometry.slide_x: "TranslateX",
    geometry.slide_y: "TranslateY",
    geometry.rotate: "Rotate",
    tone.posterise: "Posterize",
    tone.solarise: "Solarize",
    tone.autocontrast: "AutoContrast",
    tone.equalise: "Equalize",
    colour.brightness: "Brightness",
    colour.saturation: "Color",
    colour.contrast: "Contrast",
    tone.sharpness: "Sharpness",
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[(3, 32, 32), (3, 20, 45), (1, 54, 27), (3, 2, 5)], ids=str)
def images(request):
    """Twelve 8-bit images: six of noise, three of narrow range, then one grey, one flat and one of pure colours."""
    batch = torch.rand(12, *request.param)
    batch[6:9] = 0.2 + 0.5 * batch[6:9] ** 2
    batch[9] = batch[9, 0].clone()
    batch[10] = 0.6
    batch[11] = batch[11].round()
    return (batch * 255).round() / 255


def assert_matches(actual, expected, tolerance=2e-5):
    assert_close(actual, torch.stack(list(expected)), atol=tolerance, rtol=0)


def assert_same_distribution(ours, theirs):
    """A two-sample Kolmogorov-Smirnov test of each column, at the level 1e-4."""
    limit = 2.23 * (1 / len(ours) + 1 / len(theirs)) ** 0.5
    for column, samples in enumerate(zip(ours.T.double(), theirs.T.double(), strict=True)):
        points = torch.cat(samples)
        a, b = (torch.searchsorted(s.sort().values.contiguous(), points, right=True) / len(s) for s in samples)
        assert (a - b).abs().max() < limit, f"column {column}"


def torchvision_step(image, operation, magnitude):
    eight_bit = operation in (tone.posterise, tone.solarise, tone.autocontrast, tone.equalise)
    image = (image * 255).round().byte() if eight_bit else image
    image = image / 255 if operation is tone.autocontrast else image
    result = autoaugment._apply_op(image, AUGMIX_NAMES[operation], magnitude, InterpolationMode.BILINEAR, None)
    return reference.convert_image_dtype(result)


def test_resized_crops_match_torchvision(images):
    size = list(images.shape[2:])
    crops = geometry.draw_crops(len(images), *size, 0.05, CPU)
    expected = (reference.resized_crop(x, *box, size) for x, box in zip(images, crops.int().tolist(), strict=True))
    assert_matches(geometry.resized_crop(images, crops), expected)


@pytest.mark.parametrize(
    ("height", "width", "area"), [(32, 32, 0.2), (20, 45, 0.2), (64, 9, 0.5), (28, 28, 0.95), (2, 2, 0.01)]
)
def test_crops_are_distributed_as_torchvisions(height, width, area):
    image = torch.empty(1, height, width)
    theirs = [transforms.RandomResizedCrop.get_params(image, (area, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    draws = geometry.draw_crops(20_000, height, width, area, CPU), torch.tensor(theirs)
    assert_same_distribution(*(torch.column_stack([d, d[:, 2] * d[:, 3], d[:, 2] / d[:, 3]]) for d in draws))


def test_a_shift_is_a_crop_of_the_zero_padded_image(images):
    offsets = geometry.draw_offsets(len(images), 4, CPU)
    padded, corners = reference.pad(images, 4), (4 - offsets).tolist()
    expected = (reference.crop(x, *corner, *images.shape[2:]) for x, corner in zip(padded, corners, strict=True))
    assert_matches(geometry.translate(images, offsets), expected, tolerance=0)


def test_shifts_are_distributed_as_torchvisions():
    corners = [transforms.RandomCrop.get_params(torch.empty(1, 12, 12), (8, 8))[:2] for _ in range(2000)]
    assert_same_distribution(geometry.draw_offsets(20_000, 2, CPU), 2 - torch.tensor(corners))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(geometry.mirror, reference.hflip), (colour.greyscale_, lambda x: reference.rgb_to_grayscale(x).expand_as(x))],
    ids=["mirror", "greyscale"],
)
def test_only_chosen_images_are_flipped_or_made_grey(images, ours, theirs):
    chosen = torch.arange(len(images)) % 3 == 0
    expected = (theirs(x) if yes else x for x, yes in zip(images, chosen, strict=True))
    assert_matches(ours(images.clone(), chosen), expected)


@pytest.mark.parametrize(
    ("setting", "share"),
    [({"flip": True}, 0.5), ({"jitter_probability": 0.8}, 0.8), ({"greyscale_probability": 0.2}, 0.2)],
)
def test_the_stated_share_of_a_batch_changes(setting, share):
    batch = torch.rand(10_000, 3, 2, 2)
    changed = (Augmentation(**setting)(batch) != batch).flatten(1).any(1)
    assert changed.float().mean().item() == pytest.approx(share, abs=0.02)


def test_jitter_matches_torchvision_in_each_images_own_order(images):
    chains = colour.draw_jitter(len(images), 0.8)
    scalings = [reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation]
    expected = []
    for image, order, amounts in zip(images, chains.choices.tolist(), chains.amounts.tolist(), strict=True):
        for choice, amount in zip(order, amounts, strict=True):
            if choice != SKIP:
                image = reference.adjust_hue(image, amount) if choice == 3 else scalings[choice](image, 1 + amount)
        expected.append(image)
    assert_matches(colour.jitter_(images.clone(), chains), expected)


def test_hue_matches_torchvision_round_the_whole_circle(images):
    for turns in (-0.5, -0.2, 0.0, 0.05, 0.4):
        assert_matches(colour.hue(images, torch.full((12, 1, 1, 1), turns)), reference.adjust_hue(images, turns))


def test_jitter_is_distributed_as_torchvisions():
    jitter = transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)
    draws = [jitter.get_params(jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue) for _ in range(2000)]
    orders, amounts = colour.draw_jitter(24_000, 1.0)
    factors = amounts.gather(1, orders.argsort(dim=1)) + torch.tensor([1, 1, 1, 0])
    assert_same_distribution(factors, torch.tensor([draw[1:] for draw in draws]))
    assert_close(orders.unique(dim=0, return_counts=True)[1], torch.full((24,), 1000), atol=130, rtol=0)


@pytest.mark.parametrize("operation", augmix.AMOUNTS, ids=AUGMIX_NAMES.get)
def test_each_augmix_operation_matches_torchvision_at_each_magnitude(images, operation):
    magnitudes, signed = transforms.AugMix()._augmentation_space(10, images.shape[2:])[AUGMIX_NAMES[operation]]
    mildest = magnitudes.expand(10)[:3].tolist()
    theirs = mildest + [-magnitude if signed else magnitude for magnitude in mildest]
    for amount, magnitude in zip(augmix.AMOUNTS[operation], theirs, strict=True):
        actual = operation(images, torch.full((len(images), 1, 1, 1), float(amount)))
        assert_matches(actual, (torchvision_step(image, operation, magnitude) for image in images))


def test_augmix_is_the_weighted_sum_of_each_image_and_its_own_chains(images):
    mixture = augmix.draw_mixture(len(images))
    copies = []
    for row, (choices, amounts) in enumerate(zip(*mixture.chains, strict=True)):
        image = images[row // 3]
        for choice, amount in zip(choices[choices != SKIP], amounts, strict=False):
            image = list(augmix.AMOUNTS)[choice](image[None], amount.view(1, 1, 1, 1))[0]
        copies.append(image)
    parts = torch.cat([images[:, None], torch.stack(copies).unflatten(0, (-1, 3))], dim=1)
    assert_matches(augmix.mix(images, mixture), torch.einsum("nk,nkchw->nchw", mixture.weights, parts))


def test_augmix_draws_are_distributed_as_torchvisions(monkeypatch):
    image, steps, depths = torch.zeros(1, 32, 32), [], Counter()

    def record(source, name, magnitude, **_):
        depth = int(source[0, 0, 0, 0]) + 1
        depths[depth] += 1
        steps.append((list(AUGMIX_NAMES.values()).index(name), magnitude))
        return source + 1

    monkeypatch.setattr(autoaugment, "_apply_op", record)
    for _ in range(1000):
        transforms.AugMix()(image)
    theirs = torch.tensor(steps)

    (choices, amounts), weights = augmix.draw_mixture(10_000)
    used = choices != SKIP
    assert used.float().mean(0).tolist() == pytest.approx([depths[d] / 3000 for d in (1, 2, 3)], abs=0.03)
    assert_same_distribution(choices[used][:, None], theirs[:, :1])
    for index, operation in enumerate(augmix.AMOUNTS):
        pixels = 32 if operation in (geometry.slide_x, geometry.slide_y) else 1
        magnitudes = amounts[choices == index, None] * pixels, theirs[theirs[:, 0] == index, 1:]
        assert_same_distribution(*(m.round(decimals=3) for m in magnitudes))

    outer, inner = (torch.distributions.Dirichlet(torch.ones(size)).sample((10_000,)) for size in (2, 3))
    assert_same_distribution(weights, torch.column_stack([outer[:, 0], outer[:, 1:] * inner]))


@pytest.mark.parametrize("operation", [tone.autocontrast, tone.equalise])
def test_rounding_error_in_a_flat_image_is_not_stretched(operation):
    flat = 0.6 + 1e-6 * torch.randn(1, 3, 32, 32)
    assert_matches(operation(flat, torch.zeros(1, 1, 1, 1)), flat)


def test_the_plain_view_matches_torchvision(images):
    size = list(images.shape[2:])
    large = reference.resize(images, [side * 8 // 7 for side in size], InterpolationMode.BICUBIC)
    assert_matches(plain_view(images), reference.center_crop(large, size).clamp(0, 1))


def test_each_image_gets_gaussian_noise_of_its_own_strength():
    noise = (Augmentation(noise=0.04)(torch.full((500, 3, 32, 32), 0.5)) - 0.5).flatten(1)
    deviations = noise.std(1, keepdim=True)
    assert_same_distribution(deviations, 0.04 * torch.rand(5000, 1))
    assert_same_distribution((noise / deviations)[:, :2], torch.randn(5000, 2))


def test_the_defaults_change_nothing():
    batch = torch.rand(2, 3, 4, 4, dtype=torch.float64)
    assert torch.equal(Augmentation()(batch), batch)


def test_copies_of_one_image_get_different_draws():
    views = EVERYTHING(torch.rand(1, 3, 16, 16).expand(32, -1, -1, -1))
    assert len(views.unique(dim=0)) == 32


def test_a_seed_fixes_the_result_whatever_the_autocast_or_default_dtype(images):
    def views():
        torch.manual_seed(1)
        return torch.cat([EVERYTHING(images), plain_view(images)])

    expected = views()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(views(), expected)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(views(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_operations_that_need_rgb_leave_other_images_alone(channels):
    batch, amounts = torch.rand(2, channels, 4, 4), torch.full((2, 1, 1, 1), 0.3)
    assert torch.equal(colour.hue(batch, amounts), batch)
    assert torch.equal(colour.saturation(batch, amounts), batch)
    assert torch.equal(Augmentation(greyscale_probability=1)(batch), batch)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    augmentation=st.builds(
        Augmentation,
        st.just(1.0) | st.floats(0, 1, exclude_min=True),
        st.integers(0, 30),
        st.booleans(),
        st.floats(0, 1),
        st.floats(0, 1),
        st.booleans(),
    ),
    shape=st.tuples(st.integers(0, 6), st.integers(1, 4), st.integers(1, 24), st.integers(1, 24)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_views_keep_shape_dtype_device_and_range_and_spare_the_input(device, augmentation, shape, dtype, layout):
    torch.manual_seed(sum(shape))
    batch = (torch.randn(shape) + 0.5).clamp(0, 1).to(device, dtype, memory_format=layout)
    before = batch.clone()
    for view in (augmentation(batch), plain_view(batch)):
        assert (view.shape, view.dtype, view.device) == (batch.shape, dtype, batch.device)
        assert ((view >= 0) & (view <= 1)).all()
    assert torch.equal(batch, before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_crop_area", 0),
        ("min_crop_area", 1.1),
        ("shift", -1),
        ("shift", 0.5),
        ("jitter_probability", -0.1),
        ("jitter_probability", float("nan")),
        ("greyscale_probability", 2),
        ("noise", -0.1),
        ("noise", 8),
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        replace(EVERYTHING, **{name: value})


@pytest.mark.parametrize("view", [EVERYTHING, plain_view])
@pytest.mark.parametrize("batch", [torch.zeros(3, 8, 8), torch.zeros(1, 3, 8, 8, dtype=torch.uint8)])
def test_anything_but_a_float_batch_is_refused(view, batch):
    with pytest.raises(ValueError, match="float NCHW"):
        view(batch)
