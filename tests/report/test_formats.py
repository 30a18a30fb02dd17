"""Reports that a release wrote open whole."""

import json

import pytest

from neurobust import Report
from neurobust.report import Finding
from tests.paths import FIXTURES, ROOT
from tests.records import holds

FULL = FIXTURES / "report-format-1-full.json"


@pytest.mark.parametrize("folder", [FIXTURES, ROOT / "results"], ids=lambda folder: folder.name)
def test_every_stored_report_keeps_all_its_fields(folder):
    paths = list(folder.rglob("report*.json"))
    assert len(paths) > 1
    for path in paths:
        stored = json.loads(path.read_bytes())
        for figures in () if stored["attacks"] else (*stored["accuracy"].values(), *stored["per_class"]):
            figures["robust"] = None  # format 1 repeats the clean accuracy there
        assert holds(Report.load(path).record, stored | {"format_version": 3}), path


def test_a_format_1_report_shows_every_section():
    sections = {section.title: section for section in Report.load(FULL).sections()}
    assert {"Attacks", "Decision rules", "Classes", "Cost of training", "Settings"} <= set(sections)
    assert len(sections["Curves"].charts) == 3
    assert [row["kind"] for row in sections["Corruptions"].table] == ["dim", "fog"]
    assert "distilled on varied copies" in sections["Attacks"].note


def test_a_format_1_warning_becomes_a_finding():
    (warning,) = json.loads(FULL.read_bytes())["warnings"]
    assert Report.load(FULL).findings == [Finding(seen=warning)]


def test_a_field_that_a_user_added_survives_saving(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(json.loads(FULL.read_bytes()) | {"comment": "mine"}))
    report = Report.load(tmp_path)
    report.typed.curves = {name: [] for name in report.typed.curves}
    assert Report.load(report.save(tmp_path).parent).record["comment"] == "mine"
