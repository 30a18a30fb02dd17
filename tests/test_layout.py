"""Imports run downward only, and the plain-torch parts do not pull in Lightning."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
LAYERS = [
    "__main__",
    "cli",
    "demo",
    "opl pcdefense",
    "callbacks configs classifier",
    "method",
    "resuming storage",
    "evaluation",
    "attacks state_dicts",
    "report data networks checkpoints",
    "assets averaging caching gradients images metering notices optimizers outputs settings",
    "muon",
    "errors lazy",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
SOURCES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
    for package, folder in SETUP["package-dir"].items()
    for path in (ROOT / folder).rglob("*.py")
}


def part_of(module):
    return module.removeprefix("neurobust.").split(".")[0]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= 1, f"{path} reaches out of its package with a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names if not node.level)


@pytest.mark.parametrize("module", sorted(set(SOURCES) - {"neurobust.__init__"}))
def test_imports_run_downward(module):
    own = part_of(module)
    used = {part_of(name) for name in imports_of(SOURCES[module]) if name.split(".")[0] in SETUP["package-dir"]}
    assert all(DEPTH[part] > DEPTH[own] for part in used - {own}), f"{own} imports {used}"


def test_every_package_is_listed_for_the_wheel():
    assert {module.rpartition(".")[0] for module in SOURCES} == set(SETUP["packages"])


def test_help_needs_no_torch_and_evaluation_no_lightning(tmp_path):
    script = (
        "import sys, neurobust, neurobust.cli; assert 'torch' not in sys.modules; "
        "neurobust.evaluate, neurobust.load; assert 'lightning' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 0
