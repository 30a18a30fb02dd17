"""What differs on Windows, as far as any system can check it."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from neurobust.storage import SafeCheckpointIO, files
from tests.paths import ROOT

PACKAGES = ("neurobust", "callbacks", "opl", "pcdefense")
POSIX_ONLY = {
    *(
        "fcntl",
        "resource",
        "pwd",
        "grp",
        "termios",
        "pty",
        "os.fork",
        "os.getuid",
        "os.killpg",
        "os.setsid",
        "os.uname",
    ),
    *("os.sched_getaffinity", "os.pread", "os.pwrite", "os.sysconf", "os.statvfs", "os.symlink", "signal.alarm"),
    *("signal.setitimer", "signal.SIGKILL", "signal.SIGALRM", "signal.SIGHUP", "signal.SIGUSR1", "signal.SIGPIPE"),
    *("os.rename", "shutil.move"),  # there, neither replaces a file in one step
}
BINARY_OPENERS = {"Image", "tarfile", "gzip", "archive"}


def nodes(*folders):
    for path in [ROOT / "run.py", *(path for folder in folders for path in (ROOT / folder).rglob("*.py"))]:
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())))


def takes_the_locale(node):
    if not isinstance(node, ast.Call) or any(each.arg == "encoding" for each in node.keywords):
        return False
    owner, _, name = ast.unparse(node.func).rpartition(".")
    if name == "open" and owner not in BINARY_OPENERS:
        return not any(getattr(each, "value", None) in ("rb", "wb", "ab", "xb", "r+b") for each in node.args)
    return name in ("read_text", "write_text", "TextIOWrapper") and "/proc/" not in owner


def posix_only(node):
    match node:
        case ast.Import(names):
            return any(each.name in POSIX_ONLY for each in names)
        case ast.ImportFrom(module, names):
            return module in POSIX_ONLY or any(f"{module}.{each.name}" in POSIX_ONLY for each in names)
        case ast.Attribute(ast.Name(module), name):
            return f"{module}.{name}" in POSIX_ONLY
    return False


@pytest.mark.parametrize(
    ("fault", "folders", "examples"),
    [
        (takes_the_locale, (*PACKAGES, "benchmarks", "results"), ["open(p)", "p.open('w')", "(p / q).read_text()"]),
        (posix_only, PACKAGES, ["import fcntl", "from os import fork", "signal.SIGKILL"]),
    ],
)
def test_no_source_has_this_fault(fault, folders, examples):
    assert all(any(map(fault, ast.walk(ast.parse(example)))) for example in examples)
    assert not [f"{path}:{node.lineno}" for path, node in nodes(*folders) if fault(node)]


def test_a_checkpoint_is_never_copied_over_the_last(tmp_path, monkeypatch):
    def rename(source, target):
        raise FileExistsError(target)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(shutil, "copyfile", lambda *_, **__: pytest.fail("a kill now would lose both"))
    for epoch, path in enumerate([tmp_path / "last.ckpt", f"file://{tmp_path / 'last.ckpt'}"]):
        SafeCheckpointIO().save_checkpoint({"epoch": epoch}, path)
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"epoch": 1}]


@pytest.mark.parametrize(("refusals", "left"), [(2, b"new"), (99, b"old")])
def test_a_file_that_another_program_holds_open_is_waited_for(refusals, left, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    pauses, replace = [], Path.replace

    def held(source, target):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(Path, "replace", held)
    monkeypatch.setattr(files.time, "sleep", pauses.append)
    with pytest.raises(PermissionError) if left == b"old" else nullcontext(), files.replacing(path) as file:
        file.write(b"new")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [left]


def test_run_installs_once_and_hands_on_the_status(tmp_path, monkeypatch):
    for name in ("run.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    commands = []

    def call(command):
        commands.append(command)
        Path(".venv").mkdir(exist_ok=True)
        return 3 if "demo" in command else 0

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(subprocess, "call", call)
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        main = runpy.run_path(str(tmp_path / "run.py"))["main"]
    for _ in range(2):
        with pytest.raises(SystemExit, match="3"):
            main("demo", "--out", r"C:\my runs")
    assert [command[2] for command in commands] == ["venv", "pip", "neurobust", "neurobust"]
    python = tmp_path.resolve() / ".venv" / "Scripts" / "python.exe"
    assert commands[-1] == [str(python), "-m", "neurobust", "demo", "--out", r"C:\my runs"]
