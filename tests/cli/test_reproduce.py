"""`reproduce`: a paper's table from one command."""

import csv
import shlex
from pathlib import Path

import pytest

from neurobust import InputError, Report
from neurobust.cli import main, steps
from neurobust.cli.reproduce import TABLES
from neurobust.configs import presets
from neurobust.data.published import CORRUPTIONS
from neurobust.evaluation.suites import PROTOCOLS
from neurobust.report.record import Estimate
from pcdefense.study import StudyReport, callback
from tests.miniature import on_host

UNATTACKED = {"threat": "Linf 0", "accuracy": Estimate.of(1, 1), "attacks": [], "noisy_gradient": False}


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


def test_a_killed_study_is_not_taken_for_finished_and_each_classifier_gets_its_own(cli, data_root, monkeypatch):
    launched = []

    def killed(*_):
        raise SystemExit(137)

    def launch(words):
        launched.append(words[0])
        with monkeypatch.context() as patch:
            patch.setattr(callback, "adaptive_accuracy", killed if len(launched) == 4 else lambda *_: UNATTACKED)
            main(words)

    monkeypatch.setattr(steps, "launch", launch)
    few = " ".join(f"--trainer.callbacks.{name} 2" for name in ("steps", "right_images", "wrong_images", "targets"))
    few += " --trainer.callbacks.all_baselines false"
    words = ["reproduce", "pcnet/figure-8", "--data.root", data_root, "--fit", "--trainer.max_epochs 1"]
    words += ["--purifier", "--model.network.hidden [4]", "--validate", f"{few} --trainer.callbacks.confident_images 1"]
    with pytest.raises(SystemExit):
        cli(*words)
    assert list(Path("runs/pcnet").glob("validate-*/.unfinished/*/*.pt"))
    cli(*words)
    assert launched == ["fit"] * 3 + ["validate"] * 3 and not list(Path("runs/pcnet").rglob("*.pt"))
    studies = [StudyReport.load(path) for path in Path("runs/pcnet/figure-8").glob("*/study.json")]
    assert {study.typed.classifier for study in studies} == {"FCnet", "CNN"}

    cli("reproduce", "pcnet/mnist", *words[2:])
    with Path("runs/pcnet/mnist/paper.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["evaluation"]: row for row in csv.DictReader(file) if row["figure"] == "classifier's accuracy"}
    assert len(launched) == 6 and (rows["FCnet"]["paper"], rows["CNN"]["paper"]) == ("92.82", "96.50")
    for study in studies:
        assert float(rows[study.typed.classifier]["ours %"]) == pytest.approx(100 * study.typed.defences[0].clean.value)


def test_arguments_for_a_stage_that_the_table_lacks_are_refused(cli):
    assert "takes --classifier, --purifier or --fit" in cli.fails("reproduce", "pcnet/mnist", "--pretrain", "-c x y")


def test_a_dry_run_lists_five_seeds_and_writes_nothing(cli, tmp_path):
    cli("reproduce", "opl/table-2", "--dry_run")
    commands = [shlex.split(line) for line in cli.output.splitlines() if "opl/pretrain-cifar10" in line]
    assert [words[words.index("--seed_everything") + 1] for words in commands] == list("01234")
    assert "76.63 ± 0.76" in cli.output and "ours" not in cli.output and not list(tmp_path.iterdir())


def test_every_table_names_presets_and_attacks_that_exist():
    for figure in (figure for table in TABLES.values() for figure in table):
        parts = (figure.model, figure.model.source, figure.evaluation, figure.evaluation.source)
        words = [word for part in parts if part for word in part.arguments.split()]
        assert {words[place + 1] for place, word in enumerate(words) if word == "-c"} <= set(presets())
        for suite, attacks in PROTOCOLS.items():
            assert f"eval/{suite}" not in words or figure.name.removesuffix(", as logged") in ("clean", *attacks)


def test_a_failed_command_stops_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="ended with status 2"):
        steps.launch(["report"])
