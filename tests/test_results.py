"""The published tables against the records that they come from."""

import json
import shutil

import pytest
import speed_tables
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


def test_the_table_of_a_gpus_recipe_gives_the_logged_figure(tmp_path):
    shutil.copytree(RESULTS / "cifar10" / "opl-cifar10", tmp_path / "recipe" / "opl")
    (row,) = speed_tables.gpu_recipe(tmp_path)
    (attack,) = json.loads((tmp_path / "recipe/opl/autoattack-rand/report.json").read_bytes())["attacks"]
    assert row["the paper's protocol"].startswith(f"{100 * attack['logged_accuracy']:.1f} (")
