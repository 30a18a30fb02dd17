"""What one report says of each image, of its limits, and of how to repeat it."""

import copy
import csv
import html
import json
import math
import re
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch

from neurobust import InputError, Report, evaluate
from neurobust.attacks import FGSM
from neurobust.evaluation import Subject, summary
from neurobust.report.paths import without_absolute_paths
from tests.miniature import Linear
from tests.paths import FIXTURES
from tests.records import attack, built, draw_no_charts, example, shares


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    draw_no_charts(monkeypatch)


def text(report):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", report._html().decode().partition("<body>")[2])).split())


def test_each_image_has_its_origin_and_its_result_and_no_absolute_path_is_kept(tmp_path):
    model = Linear(3)
    images, labels = model.problem(6)
    sources = [str(tmp_path / "val" / name) for name in ("=a/1.png", "b/1.png", "b/2.png", "c.png", "d.png", "e.png")]
    command = ["neurobust", "validate", f"--data.root={tmp_path / 'val'}", "--name", "a; b"]
    origin = {"indices": torch.tensor([3, 4, 5, 9, 1, 2]), "checkpoint": str(tmp_path / "last.ckpt")}
    subject = Subject(sources=sources, command=command, **origin)
    report = evaluate(model, images, labels, {"one step": FGSM()}, eps="2/255", subject=subject)
    columns, logits = report.per_image, model(report.adversarial).detach()
    rivals = logits.scatter(1, labels[:, None], -math.inf).amax(1)
    assert columns == {
        "index": [3, 4, 5, 9, 1, 2],
        "source": ["=a/1.png", "b/1.png", "b/2.png", "c.png", "d.png", "e.png"],
        "label": labels.tolist(),
        "clean_prediction": labels.tolist(),
        "adversarial_prediction": logits.argmax(1).tolist(),
        "correct": (logits.argmax(1) == labels).tolist(),
        "margin": pytest.approx((rivals - logits[range(6), labels]).tolist(), abs=1e-5),
        "distance": pytest.approx([2 / 255] * 6, abs=1e-6),
        "attack": ["one step"] * 6,
    }
    folder = report.save(tmp_path / "out").parent
    with (folder / "images.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (list(rows[0]), rows[0]["source"]) == (list(columns), "'=a/1.png")
    assert [float(row["margin"]) for row in rows] == columns["margin"] == Report.load(folder).per_image["margin"]
    for name in ("report.html", "report.json", "images.csv"):
        assert str(tmp_path) not in (folder / name).read_text(encoding="utf-8")
    facts = ["neurobust validate --data.root=val --name 'a; b'", "3 to 5, 9, 1 to 2", "9 c.png", "cpu (", "float32"]
    for fact in [*facts, f"torch {torch.__version__}", "Change: Linf 2/255, shown at 64x."]:
        assert fact in text(report)


def test_the_digest_of_the_images_follows_pixels_and_labels_alone():
    images, labels = Linear().problem(4)
    nudged = images.clone()
    nudged[3, 0, 0, 0] += 1e-3
    cases = [(images, labels, 4), (images, labels, 1), (nudged, labels, 4), (images, 1 - labels, 4)]
    first, *others = (evaluate(Linear(), x, y, {}, batch_size=size).typed.images_digest for x, y, size in cases)
    assert [each == first for each in others] == [True, False, False]


def test_targets_and_least_changes_give_a_success_rate_a_median_and_a_curve(monkeypatch, tmp_path):
    model = Linear(3)
    images, labels = model.problem(5)
    targets = torch.cat([labels[:1], (labels[1:] + 1) % 3])
    more = {"targets": targets, "least": torch.tensor([0, 0.25, 0.25, 0.5, math.inf])}
    monkeypatch.setattr(summary, "nearest_of", copy.copy)
    monkeypatch.setattr(summary, "sizes_of", lambda *_: more["least"])
    made = evaluate(model, images, labels, {"FGSM": FGSM()}, eps=0.01, targets=targets)
    report = Report.load(made.save(tmp_path).parent)
    assert 0 < report.target_success == (model(made.adversarial).argmax(1) == more["targets"]).double().mean() < 1
    assert (report.per_image["target"], report.per_image["distance"]) == tuple(each.tolist() for each in more.values())
    assert (report.median_least_change, report.accuracy_by_budget) == (0.25, [(0, 0.8), (0.25, 0.4), (0.5, 0.2)])
    assert "Infinity" not in (tmp_path / "report.json").read_text()
    assert sum(report.per_image["reached"]) / 5 == pytest.approx(report.target_success)
    assert (tmp_path / "charts" / "least-change.svg").exists()
    assert [chart.title for section in report.sections() for chart in section.charts] == ["Target not reached"]
    for fact in ("At Linf 0.01, targeted", f"success is at least {report.target_success:.1%} (95%", "change is 0.25."):
        assert fact in text(report)


def test_a_median_that_was_not_found_is_said():
    report = built(suite="minimal", columns={"distance": [0.1, None]}, least_change={"median": None})
    assert report.median_least_change == math.inf and "none was found for half" in text(report)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "at most 20.0% (95% interval 13.3 to 28.9)."),
        ({}, "evaluate(model, images, labels, attacks='audit', norm='linf', eps=8/255, seed=0)"),
        ({}, "Linf 8/255 No pixel value may change by more than 8/255"),
        ({"effort": 0.2}, "The effort was low, at 0.2"),
        ({"suite": "quick"}, "The quick suite is a low effort"),
        ({"stopped": "interrupted"}, "This run is unfinished: it was interrupted."),
        ({"stopped": "time limit"}, "The checks for gradient masking did not all run."),
        ({"suite": "custom"}, "The checks for gradient masking did not run"),
        ({"eps": 0}, "did not run, since the budget is 0."),
        ({"gallery": [example()]}, "Change: Linf 8/255, shown at 16x."),
    ],
)
def test_the_page_qualifies_its_figures(fields, said):
    report = built(correct=shares(20), **fields)
    assert said in text(report)
    assert ("No check found" in text(report)) == ("stopped" not in fields and "did not run" not in said)
    assert ("unfinished" in repr(report)) == ("stopped" in fields)


@pytest.mark.parametrize(("suite", "marked"), [("audit", "Square"), ("custom", "BPDA")])
def test_the_attack_that_did_the_damage_is_marked(suite, marked):
    attacks = [attack("PGD", 0.9), attack("Square", 0.3, access="black-box"), attack("BPDA", 0.2)]
    page = text(built(correct=shares(20), suite=suite, attacks=attacks))
    assert re.findall(r"(PGD|Square|BPDA) most damage", page) == [marked]
    assert f'"{marked}" did the most damage' in page and "black-box The attack sees only" in page


def test_of_a_thousand_classes_the_worst_few_are_shown():
    report = built(correct=[1] * 700 + [0.5, 0] + [1] * 298, classes=1000)
    (section,) = (each for each in report.sections() if each.title == "Classes")
    assert [row["class"] for row in section.table[:2]] == ["class 701", "class 700"]
    assert (len(section.table), len(report.record["per_class"])) == (10, 1000)


def test_an_earlier_report_says_what_it_lacks_and_shows_no_absolute_path(tmp_path):
    report = Report.load(FIXTURES / "format-2" / "steady")
    report.typed.model.checkpoint = report.typed.model.settings["pretrained"] = "/home/ada/last.ckpt"
    assert report.per_image is None and "not recorded" in text(report) and "/home" not in text(report)
    built().save(tmp_path)
    report.save(tmp_path)
    assert not (tmp_path / "images.csv").exists()


def test_columns_of_unequal_length_are_refused(tmp_path):
    record = built().record
    record["per_image"]["correct"].pop()
    (tmp_path / "report.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="correct has 1 values for 2 images"):
        Report.load(tmp_path)


def test_images_on_disk_are_saved_a_batch_at_a_time(tmp_path, monkeypatch):
    class Store:
        shape = (5, 1, 2, 2)

        def __getitem__(self, indices):
            sizes.append(len(indices))
            return images[indices]

    images, sizes = torch.rand(Store.shape), []
    monkeypatch.setattr("neurobust.report.result._VALUES_AT_ONCE", 8)
    report = Report(built().typed, Store(), torch.arange(5))
    report.save(tmp_path)
    with np.load(tmp_path / "adversarial.npz") as saved:
        assert np.array_equal(saved["test_x"], images) and saved["test_y"].tolist() == [0, 1, 2, 3, 4]
    assert sizes == [2, 2, 1]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("/home/ada/project/runs/last.ckpt", "runs/last.ckpt"),
        ("--data.root=/home/ada/my data/val", "--data.root=val"),
        ('{"root": "/mnt/a b/val", "eps": "8/255"}', '{"root": "val", "eps": "8/255"}'),
        ("[/mnt/a.ckpt,/mnt/b.ckpt]", "[a.ckpt,b.ckpt]"),
        ("C:\\Users\\ada\\net.pt", "net.pt"),
        *((same, same) for same in ("timm/resnet18", "8 / 255", "8 /255", "https://example.org/a", "../a")),
    ],
)
def test_only_absolute_paths_are_shortened(given, kept):
    assert without_absolute_paths(given, PurePosixPath("/home/ada/project")) == kept


def test_one_image_is_not_a_plural():
    assert "1 image, " in str(built(correct=(1,)))
