"""How benchmarks/gpu.py keeps its place. `gpu.py --tiny` rehearses the steps themselves."""

import subprocess

import pytest
import speed_tables

from neurobust.cli.steps import Step

pytest.importorskip("torchattacks")
import gpu


@pytest.fixture
def session(tmp_path):
    return gpu.Session(gpu._parser().parse_args(["--out", str(tmp_path), "--runs", str(tmp_path), "--minutes", "10"]))


def test_a_finished_step_is_not_taken_again_and_fills_its_table(session, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu.waits, "KINDS", {"a step": lambda: 0.125})
    ((_, take),) = session.waits()
    take()
    assert not list(session.waits())
    assert "| a step | 0.12 |" in speed_tables.gpu_page(tmp_path)


def test_the_recipe_gets_the_epochs_that_fit(session):
    seconds = {"views": [0.01, 0.01], "finetuning, 64": [0.05, 0.02], "pretraining, 64": [0.1, 0.06]}
    session._write("speed", {name: [{"ours, s": str(each)} for each in rows] for name, rows in seconds.items()})
    assert session._epochs(64) == int(600 / (93 * 0.1 + 2))


@pytest.mark.parametrize("saves", [True, False])
def test_a_fit_that_runs_out_of_time_goes_on_unless_it_gets_nowhere(saves, session, tmp_path, monkeypatch):
    step, commands = Step(tmp_path, "fit", ("fit", "-c", "baseline/fc-mnist")), []

    def run(words, timeout, check):
        commands.append(words)
        if saves:
            (folder := step.folder / str(len(commands))).mkdir(parents=True)
            (folder / "last.ckpt").touch()
        if len(commands) == 1:
            raise subprocess.TimeoutExpired(words, timeout)

    monkeypatch.setattr(subprocess, "run", run)
    plan = session._commands(step)
    if not saves:
        with pytest.raises(SystemExit, match="saved nothing"):
            next(plan)[1]()
        return
    for _, take in plan:
        take()
    assert step.done and commands[1][-2:] == ["--ckpt_path", str(step.folder / "1" / "last.ckpt")]
