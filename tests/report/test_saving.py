"""What a report's folder holds after saving."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

from neurobust import InputError, Report, evaluate
from neurobust.attacks import FGSM
from neurobust.evaluation import Subject
from neurobust.report import Comparison
from tests.miniature import Linear


def run(attacks=None, **settings):
    model = Linear()
    return evaluate(model, *model.problem(8), {"FGSM": FGSM()} if attacks is None else attacks, **settings)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def files_limited_to(size):
    """A longer write fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_loaded_report_keeps_its_own_images_and_removes_another_runs(tmp_path):
    run().save(tmp_path)
    images, loaded = contents(tmp_path)["adversarial.npz"], Report.load(tmp_path)
    loaded.typed.name = "renamed"
    loaded.save(tmp_path)
    assert contents(tmp_path)["adversarial.npz"] == images
    run().save(tmp_path)
    loaded.save(tmp_path)
    assert set(contents(tmp_path)) == {"report.json", "report.html", "images.csv"}


@pytest.mark.parametrize("size", [100, 4000], ids=["no room", "room for the small files alone"])
def test_a_full_disk_is_named_and_changes_nothing(size, tmp_path):
    run().save(tmp_path)
    before, report, calls = contents(tmp_path), run(), []
    report.on_saved = lambda: calls.append(Report.load(tmp_path).record == report.record)
    with pytest.raises(OSError, match=str(tmp_path)), files_limited_to(size):
        report.save(tmp_path)
    assert (contents(tmp_path), calls) == (before, [])
    for _ in range(2):
        report.save(tmp_path)
    assert calls == [True]


def test_with_no_attack_there_is_no_robust_accuracy(tmp_path):
    report = run({})
    assert "robust" not in report.save(tmp_path).read_text(encoding="utf-8").replace("neurobust", "")
    loaded = Report.load(tmp_path)
    assert (report.clean_accuracy, report.robust_accuracy, loaded.robust_accuracy) == (1, None, None)
    assert {row["robust"] for row in loaded.record["per_class"]} == {None}
    assert "robust" not in f"{report}{Comparison([report])}"
    assert run({}, eps=0.5, steps_sweep=[5]).robust_accuracy == 0


@pytest.mark.parametrize("kind", ["U", "S", object])
def test_numpy_class_names_are_names(kind, tmp_path):
    run(subject=Subject(class_names=np.array(["cat", "dog"], kind), training_seed=np.int64(3))).save(tmp_path)
    assert Report.load(tmp_path).record["class_names"] == ["cat", "dog"]


@pytest.mark.parametrize("fields", [{"training_seed": "first"}, {"training_cost": {"seconds": "long"}}])
def test_a_subject_that_no_report_could_hold_is_refused_at_once(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Subject(**fields)
