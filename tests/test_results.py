"""The published tables against the records that they come from."""

import json

import pytest
import tables

from tests.paths import ROOT

RESULTS = ROOT / "results"


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_what_the_records_give(page):
    assert tables.rewritten(page) == page.read_text(encoding="utf-8")


def test_the_pages_with_figures_are_found():
    assert {"README.md", "results.md"} <= {page.name for page in tables.PAGES}


def test_cifar10_records_are_of_the_test_set_and_hold_none_of_its_pictures():
    records = [json.loads(path.read_bytes()) for path in RESULTS.glob("cifar10/*/*/report.json")]
    assert {(record["data"]["split"], len(record["gallery"])) for record in records} == {("test", 0)}
