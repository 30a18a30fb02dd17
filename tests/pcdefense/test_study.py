import json
from html.parser import HTMLParser

import pytest
import torch

from neurobust import InputError
from neurobust.evaluation import Subject
from neurobust.storage.jobs import SavedJobs
from pcdefense import Mixture, Noise, PCnetPurifier, Purifier, Study, StudyReport
from pcdefense.paper import TABLES
from pcdefense.study.counts import categories
from pcdefense.study.figures import figures_of
from tests.miniature import Linear
from tests.paths import FIXTURES
from tests.records import MARKUP, draw_each_chart_once, edits, holds, is_escaped

FORMAT_1 = FIXTURES / "study-format-1.json"
FEW = {"confident_images": 2, "adaptive_images": 2, "effort": 0.01}


class Lookup(Purifier):
    """Returns the nearest stored image, and so restores everything. It misclassifies those with an odd index."""

    classifies = True

    def __init__(self, images, labels):
        super().__init__()
        self.register_buffer("images", images)
        self.register_buffer("answers", (labels + torch.arange(len(labels)).to(labels) % 2) % 3)

    def nearest(self, images):
        return torch.cdist(images.flatten(1), self.images.flatten(1)).argmin(1)

    def forward(self, images):
        return torch.eye(3).to(images)[self.answers[self.nearest(images)]]

    def purify(self, images):
        return self.images[self.nearest(images)]


@pytest.fixture(scope="module")
def known():
    """A study with known answers: a linear classifier that is wrong on the last 4 of 20 images, behind a lookup."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    classifier = Linear(3).to(device)
    images, labels = classifier.problem(20)
    labels[16:] = (labels[16:] + 1) % 3
    settings = {**FEW, "adaptive_images": 20, "adaptive_linf": 0.01, "adaptive_l2": 0.05, "confidence": 0.05}
    study = Study(steps=40, learning_rate=0.02, constant=5, eps=0.05, **settings)
    subject = Subject(class_names=["<script>a</script>", "b & c", '"d"'])
    report = study.run(PCnetPurifier(classifier, Lookup(images, labels)), images, labels, subject)
    return report, classifier, images, labels


def test_a_perfect_purifier_restores_every_example_along_the_way_back(known):
    record = known[0].record
    assert record["own_accuracy"]["value"] == 0.5
    assert [each["clean"]["value"] for each in record["defences"][:2]] == [0.8, 0.8]
    for row, own in zip([row for row in record["attacks"] if row["attack"] == "C&W"], (16, 0), strict=True):
        assert (row["images"], row["attempts"]) == (10, 20)
        assert row["categories"]["attacked"] == {"A": 20, "B": 0, "C": 0, "D": 0}
        assert row["restored"]["Lookup"] == {"count": 16, "of": 16}
        assert row["restored"]["no defence"] == {"count": 0, "of": 16}
        assert row["restored_of_all_errors"] == {"count": 16, "of": 20}
        assert row["own"] == {"count": own, "of": 16}
        assert row["misclassified"]["purified"] == {"count": 4, "of": 20}
        assert {"right": {"attacked": False, "own": bool(own), "purified": True}, "count": 16} in row["paths"]
        assert sum(each["restored"]["Lookup"]["count"] for each in row["per_class"]) == 16
        assert [row["cosines"][kind]["Lookup"] for kind in ("toward", "likeness")] == pytest.approx([1, 1], abs=1e-4)
        assert row["cost"]["backward"] == 20 * 40


def test_the_figures_by_name_are_the_known_ones(known):
    figures = figures_of(known[0].typed)
    assert figures["classifier's accuracy"] == (80, 20) and figures["purifier's own accuracy"] == (50, 20)
    assert figures["C&W, classified: restored"] == (100, 10)
    assert figures["C&W, classified: restored, of all errors"] == (80, 10)
    assert figures["C&W, misclassified: purifier's own errors"] == (100, 10)
    assert figures["others, misclassified: errors after purifying"] == (20, 10)
    assert {figure.name for table in ("mnist", "table-3") for figure in TABLES[f"pcnet/{table}"]} <= set(figures)


def test_the_attacks_of_a_study_reach_the_closed_form(known):
    report, classifier, images, labels = known
    for run, threat in zip(report.record["defences"][0]["adaptive"], [("linf", 0.01), ("l2", 0.05)], strict=True):
        assert run["accuracy"]["value"] == (classifier.best_margin(images, labels, *threat) < 0).double().mean().item()
    errors = sum(row["fooled"]["count"] for row in report.record["attacks"] if row["attack"] == "PGD")
    assert errors == pytest.approx((classifier.best_margin(images, labels, "l2", 0.05) > 0).sum().item(), abs=1)


def test_the_cut_off_is_the_first_moment_at_which_the_answer_is_right(known):
    examples = known[0].record["examples"]
    assert len({each["index"] for each in examples}) == 3
    for each in examples:
        clean, _, attacked, cut, purified = each["panels"]
        assert clean["class"] == cut["class"] == purified["class"] == each["label"] != attacked["class"]
        curve = each["release"]
        first = next(
            k for k, pair in enumerate(zip(curve["label"], curve["mistaken"], strict=True)) if pair[0] > pair[1]
        )
        assert (cut["title"], cut["p"]) == (f"cut off at {curve['at'][first]:.3g}", curve["label"][first])


def test_the_categories_are_table_1s():
    """Figure 5's three attempts on a 0, then a failure and a success with no aim."""
    found = categories(torch.tensor([0, 3, 3, 0, 7]), torch.zeros(5).long(), torch.tensor([8, 1, 3, -1, -1]))
    assert found == {"A": 1, "B": 1, "C": 2, "D": 1}


def test_the_page_stands_alone_and_keeps_names_as_text(known, tmp_path):
    page, tags, text = known[0].save(tmp_path).read_text(encoding="utf-8"), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, more: tags.append((tag, dict(more))), text.append
    parser.feed(page)
    assert "<script>a</script>" in text
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [more["src"][:15] for tag, more in tags if tag == "img"] == ["data:image/png;"] * 3 * (5 + 8)
    assert StudyReport.load(tmp_path).save(tmp_path / "again").read_text(encoding="utf-8") == page


@pytest.mark.parametrize(("change", "message"), [({"format_version": 2}, "Upgrade"), ({"attacks": []}, "not a whole")])
def test_a_newer_or_damaged_record_is_named(change, message, known, tmp_path):
    (tmp_path / "study.json").write_text(json.dumps(known[0].record | change))
    with pytest.raises(InputError, match=message):
        StudyReport.load(tmp_path)


def test_a_truncated_study_is_named_and_one_from_a_windows_editor_opens(known, tmp_path):
    path, text = tmp_path / "study.json", json.dumps(known[0].record, indent=1)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert StudyReport.load(tmp_path).record == known[0].record
    path.write_text(text[:-1])
    with pytest.raises(InputError, match=r"study\.json is not a whole neurobust study"):
        StudyReport.load(tmp_path)


def test_no_edited_field_becomes_markup_or_a_traceback(tmp_path, monkeypatch):
    draw_each_chart_once(monkeypatch)
    record = json.loads(FORMAT_1.read_text())
    record["examples"] = record["examples"][:1]
    path, shown = tmp_path / "edited.json", set()
    for field, text in edits(record, [MARKUP, 0]):
        path.write_text(text)
        try:
            edited = StudyReport.load(path)
        except InputError as error:
            assert str(path) in str(error)
            continue
        page = edited.save(tmp_path).read_text(encoding="utf-8")
        assert is_escaped(page) and "\x1b" not in repr(edited), field
        shown |= {field} if "&lt;x-" in page else set()
    assert {("examples", 0, "panels", 0, "image"), ("attacks", 0, "per_class", 0, "name"), ("classifier",)} <= shown


def test_one_seed_gives_one_study_also_of_a_random_classifier():
    images, labels = torch.rand(6, 1, 6, 6), torch.arange(6) % 2
    mixture = Mixture((1, 6, 6), 2, 1, 1)
    mixture.fit(images, labels)
    model, state, records = PCnetPurifier(Linear(noise=0.1), mixture), torch.get_rng_state(), []
    for _ in range(2):
        record = Study(steps=2, adaptive_linf=0, **FEW).run(model, images, labels).record
        records.append(record | {"attacks": [row | {"cost": None} for row in record["attacks"]]})
    assert records[0] == records[1]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_study_keeps_no_absolute_path(fit, cli, tmp_path):
    trained = fit("pc/mnist", "--model.classifier", "cnn-mnist", "--model.network", "Threshold")
    few = [f"--trainer.callbacks.{name}=2" for name in ("steps", "right_images", "confident_images", "adaptive_images")]
    words = ["-c", "eval/pcnet-study", *few, "--trainer.callbacks.all_baselines=false"]
    study = StudyReport.load(cli("validate", "--ckpt_path", (trained / "last.ckpt").absolute(), *words))
    assert study.typed.model.checkpoint.endswith("last.ckpt") and str(tmp_path) not in str(study.record)


def test_a_killed_study_repeats_no_finished_job_and_ends_the_same(tmp_path, monkeypatch):
    images, labels = torch.rand(6, 1, 6, 6), torch.arange(6) % 2
    model, put, finished = PCnetPurifier(Linear(), Noise()), SavedJobs.put, []

    def killed_twice(store, key, record):
        put(store, key, record)
        finished.append(key)
        if len(finished) in (5, 20):  # among the examples, and among the adaptive attacks
            raise SystemExit

    def run(**settings):
        study = Study(all_baselines=False, **{"steps": 5, "constant": 100, **FEW, **settings})
        del study.adaptive_threats[1]
        return study.run(model, images, labels)

    monkeypatch.setattr(SavedJobs, "put", killed_twice)
    for _ in range(2):
        with pytest.raises(SystemExit):
            run(resume_dir=tmp_path / "kept")
    resumed, whole = run(resume_dir=tmp_path / "kept"), run()
    assert len(finished) == len(set(finished)) > 20 and resumed.typed.examples
    for row in (*resumed.typed.attacks, *whole.typed.attacks):
        row.cost.seconds = 0
    assert resumed.record == whole.record
    assert [each.name for each in whole.typed.defences] == ["no defence", "Noise", "Gaussian blur"]

    other = run(resume_dir=tmp_path / "kept", steps=3)
    assert other.typed.attacks[0].cost.backward / 3 == resumed.typed.attacks[0].cost.backward / 5
    for left, report in ((1, resumed), (0, other)):
        report.save(tmp_path)
        assert len(list((tmp_path / "kept").iterdir())) == left


def test_a_purifier_with_no_classes_of_its_own_is_studied_on_all_images(fit, cli):
    classifier = fit("baseline/fc-cifar10", "--model.network.hidden", "[4]") / "last.ckpt"
    checkpoint = fit("pc/cifar10-best", "--model.classifier", classifier) / "last.ckpt"
    few = [f"--trainer.callbacks.{name}={value}" for name, value in {**FEW, "steps": 2, "adaptive_linf": 0}.items()]
    folder = cli("validate", "--ckpt_path", checkpoint, "-c", "eval/pcnet-study-cifar10", *few)
    record = StudyReport.load(folder).record
    assert (record["data"]["split"], record["threat"], record["own_accuracy"]) == ("test", "Linf 2/255", None)
    attacks = ["C&W", "FGSM", "BIM", "PGD", "confident C&W"]
    assert [(row["attack"], row["group"]) for row in record["attacks"]] == [(name, "all") for name in attacks]
    assert f"Study: {folder / 'study.html'}" in cli.output


def test_a_format_1_study_still_opens(tmp_path):
    report = StudyReport.load(FORMAT_1)
    assert holds(report.record, json.loads(FORMAT_1.read_text()))
    assert "It restores <strong>100.0%</strong>" in report.save(tmp_path).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("model", "message"), [(Linear, "needs a PCnetPurifier"), (PCnetPurifier, "needs a classifier")]
)
def test_a_study_needs_a_purifier_with_a_classifier(model, message):
    with pytest.raises(InputError, match=message):
        Study().run(model(), torch.rand(2, 1, 28, 28), torch.zeros(2).long())
