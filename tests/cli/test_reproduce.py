"""`reproduce`: a paper's table from one command."""

import csv
import shlex
from pathlib import Path

import pytest

from neurobust import InputError, Report
from neurobust.cli import main, steps
from neurobust.configs import presets
from neurobust.data.published import CORRUPTIONS
from neurobust.evaluation.suites import PROTOCOLS
from opl.paper import TABLES
from tests.miniature import on_host


def test_a_table_is_run_once_goes_on_after_a_stop_and_stands_beside_the_papers(cli, data_root, monkeypatch):
    launched = []

    def launch(words):
        launched.append(words)
        if len(launched) == 1:
            main([*words, "--trainer.max_epochs", "1"])
            raise KeyboardInterrupt
        main(words)

    monkeypatch.setattr(steps, "launch", launch)
    monkeypatch.setitem(TABLES, "opl/table-10", TABLES["opl/table-10"][1::2])  # OPL's column
    tiny = "--model.network.channels 2 --model.network.layers 1 --trainer.max_epochs 2"
    words = ["reproduce", "opl/table-10", "--data.root", data_root, "--seeds", 2, "--fit", tiny]
    words += ["--pretrain", "--model.projection_dim 8"]
    words += ["--validate", "--robustness.corruptions.severities [1] --robustness.draws 1"]
    with pytest.raises(KeyboardInterrupt):
        cli(*words)
    cli(*words)
    assert "not at the paper's settings" in cli.output
    assert ["--ckpt_path" in each for each in launched] == [False, True, False, True, False, False, True]
    assert [on_host(path)["epoch"] for path in Path("runs/opl").glob("*/final.ckpt")] == [1] * 4

    with Path("runs/opl/table-10/paper.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["figure"]: row for row in csv.DictReader(file)}
    reports = [Report.load(path) for path in Path("runs/opl").rglob("report.json")]
    fog = [100 * row["accuracy"]["value"] for each in reports for row in each.corruptions if row["kind"] == "fog"]
    assert {each.record["model"]["training_seed"] for each in reports} == {0, 1}
    assert set(rows) == {*CORRUPTIONS, "mean over corruptions"} and {row["runs"] for row in rows.values()} == {"2"}
    assert (rows["fog"]["paper"], float(rows["fog"]["ours %"])) == ("77.59", pytest.approx(sum(fog) / 2))

    sources = next(Path("runs/opl").glob("pretrain-*"))
    sources.rename("aside")
    cli(*words, "--data.root", f"{data_root}/")
    assert len(launched) == 7
    Path("aside").rename(sources)
    cli(*words, "--finetune", "--model.learning_rate 0.1", "--dry_run")
    assert cli.output.count("neurobust ") == 4 and "pretrain-cifar10" not in cli.output and len(launched) == 7


def test_a_dry_run_lists_five_seeds_and_writes_nothing(cli, tmp_path):
    cli("reproduce", "opl/table-2", "--dry_run")
    commands = [shlex.split(line) for line in cli.output.splitlines() if "opl/pretrain-cifar10" in line]
    assert [words[words.index("--seed_everything") + 1] for words in commands] == list("01234")
    assert "76.63 ± 0.76" in cli.output and "ours" not in cli.output and not list(tmp_path.iterdir())


def test_every_table_names_presets_and_attacks_that_exist():
    for figure in (figure for table in TABLES.values() for figure in table):
        words = f"{figure.model.pretrain} {figure.model.finetune} {figure.evaluation.arguments}".split()
        assert {words[place + 1] for place, word in enumerate(words) if word == "-c"} <= set(presets())
        for suite, attacks in PROTOCOLS.items():
            assert f"eval/{suite}" not in words or figure.name.removesuffix(", as logged") in ("clean", *attacks)


def test_a_failed_command_stops_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="ended with status 2"):
        steps.launch(["report"])
