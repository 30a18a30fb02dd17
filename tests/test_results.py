"""The published tables against the records that they come from."""

import json
import runpy

import pytest

from tests.paths import ROOT

RESULTS = ROOT / "results"
TABLES = runpy.run_path(RESULTS / "tables.py")


@pytest.mark.parametrize("page", TABLES["PAGES"], ids=lambda page: page.name)
def test_the_tables_are_what_the_records_give(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table " in text
    assert TABLES["rewritten"](page) == text


def test_cifar10_records_are_of_the_test_set_and_hold_none_of_its_pictures():
    records = [json.loads(path.read_bytes()) for path in RESULTS.glob("cifar10/*/*/report.json")]
    assert {(record["data"]["split"], len(record["gallery"])) for record in records} == {("test", 0)}
