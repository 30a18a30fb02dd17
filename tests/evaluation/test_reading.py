"""Every form of data gives the result of the same images in a tensor."""

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from neurobust import Classifier, InputError, evaluate
from neurobust.attacks import FGSM
from neurobust.callbacks import Robustness
from neurobust.data import ImageFolder
from neurobust.data.pictures import Pictures
from neurobust.data.store import ImageStore
from neurobust.evaluation import Subject
from tests.data.folders import write
from tests.miniature import Linear

PIXELS = torch.randint(256, (10, 1, 6, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IMAGES, LABELS = PIXELS / 255, torch.arange(10) % 2
PICTURES = [(Image.fromarray(image[0].numpy()), int(label)) for image, label in zip(PIXELS, LABELS, strict=True)]
DATASET = TensorDataset(IMAGES, LABELS)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(IMAGES, LABELS.tolist(), strict=True))


def attack(model, *data, **settings):
    return evaluate(model, *data, attacks={"one": FGSM()}, progress=False, **settings)


@pytest.mark.parametrize(
    "data",
    [
        DATASET,
        DataLoader(DATASET, 3),
        DataLoader(TensorDataset(PIXELS, LABELS), 4),
        DataLoader(PICTURES, 3),
        DataLoader(PICTURES, 3, collate_fn=list),
        DataLoader([{"label": y, "pixel_values": x} for x, y in DATASET], 3),
        DataLoader(Stream(), 3),
        Stream(),
        PICTURES,
        zip(IMAGES.split(4), LABELS.split(4), strict=True),
    ],
)
def test_any_form_of_data_gives_the_result_of_a_tensor(data):
    report = attack(model := Linear(), data)
    assert torch.equal(report.adversarial, attack(model, IMAGES, LABELS).adversarial)
    assert torch.equal(report.labels, LABELS)


def test_a_shuffled_subset_keeps_each_images_index_and_repeats_with_the_seed():
    loader, model = DataLoader(Subset(DATASET, [9, 7, 5, 4, 1]), 2, shuffle=True), Linear()
    report = attack(model, loader)
    index = list(report.record["per_image"]["index"])
    assert sorted(index) == [1, 4, 5, 7, 9] and list(attack(model, loader).record["per_image"]["index"]) == index
    assert torch.equal(report.adversarial, attack(model, IMAGES, LABELS).adversarial[index])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([DataLoader(TensorDataset(2 * IMAGES - 1, LABELS), 4)], "`mean` and `std`"),
        ([DataLoader(DATASET), "pgd"], "given by name"),
        ([DataLoader(IMAGES, 4)], r"batches of \(images, labels\)"),
        ([[{"photo": IMAGES, "label": LABELS}]], "It has: .*photo"),
        ([[(IMAGES, LABELS), (IMAGES[..., :5], LABELS)]], "differ in shape"),
        ([TensorDataset(IMAGES[:0], LABELS[:0])], "no images"),
        ([IMAGES], "labels must be given"),
    ],
)
def test_bad_data_gets_a_clear_error(data, message):
    with pytest.raises(InputError, match=message):
        attack(Linear(), *data)


def test_a_large_folder_is_read_and_returned_in_parts_with_its_file_names(tmp_path, monkeypatch):
    for name, value in (
        ("data.splits._KEPT_BYTES", 0),
        ("data.store._PIECE", 512),
        ("evaluation.run._RETURNED_BYTES", 0),
    ):
        monkeypatch.setattr(f"neurobust.{name}", value)
    sizes, read = [], Pictures.read
    monkeypatch.setattr(Pictures, "read", lambda self, rows: sizes.append(len(rows)) or read(self, rows))
    for shade in range(12):
        write(tmp_path / "data", f"test/{'ab'[shade % 2]}/{shade}", shade)
    data = ImageFolder(tmp_path / "data", greyscale=True)
    data.setup("validate")
    report = attack(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), data.test_split, eps=0)
    assert max(sizes) <= 4 and isinstance(report.adversarial, ImageStore)
    shades = (255 * report.adversarial[:][:, 0, 0, 0]).round().int().tolist()
    assert [int(source.split("/")[1]) for source in report.record["per_image"]["source"]] == shades


def test_mean_and_std_are_the_models_own_normalisation_and_the_budget_stays_in_pixels():
    inner = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    report = attack(inner, IMAGES, LABELS, mean=0.4, std=[0.2], eps=0.1)
    assert torch.equal(
        report.adversarial, attack(lambda x: inner((x - 0.4) / 0.2), IMAGES, LABELS, eps=0.1).adversarial
    )
    assert "mean 0.4 and std 0.2" in report.notes[0] and inner.training
    for wrong, message in (
        ({"std": None}, "both"),
        ({"mean": 120}, "255"),
        ({"std": [1, 1]}, "not 2"),
        ({"std": 0}, "0"),
    ):
        with pytest.raises(InputError, match=message):
            attack(inner, IMAGES, LABELS, **{"mean": 0.4, "std": 0.2, **wrong})


def test_a_loader_that_shuffles_takes_one_target_for_all_and_not_one_each(trainer):
    loader, model = DataLoader(DATASET, 4, shuffle=True), Linear()
    assert attack(model, loader, targets=torch.tensor(1)).per_image["target"] == [1] * 10
    with pytest.raises(InputError, match="shuffle=False"):
        attack(model, loader, targets=1 - LABELS)
    with pytest.raises(InputError, match="shuffle=False"):
        trainer(callbacks=[Robustness(targets=(1 - LABELS).tolist())]).validate(Classifier(model), loader)


def test_numbered_classes_may_be_fewer_than_the_models():
    assert attack(Linear(4), IMAGES, LABELS, subject=Subject(class_names=["0", "1"])).typed.class_names == list("0123")
    with pytest.raises(InputError, match="2 class names"):
        attack(Linear(4), IMAGES, LABELS, subject=Subject(class_names=["cat", "dog"]))
