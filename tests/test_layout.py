"""The wheel is whole, and imports are lazy. import-linter checks their order, by the contracts in pyproject.toml."""

import subprocess
import sys
import tomllib

from tests.miniature import not_simulated
from tests.paths import ROOT

SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
SOURCES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
    for package, folder in SETUP["package-dir"].items()
    for path in (ROOT / folder).rglob("*.py")
}


def test_every_package_is_listed_for_the_wheel():
    assert {module.rpartition(".")[0] for module in SOURCES} == set(SETUP["packages"])


@not_simulated
def test_help_needs_no_torch_and_evaluation_no_lightning(tmp_path):
    script = (
        "import sys, neurobust, neurobust.cli; assert 'torch' not in sys.modules; "
        "neurobust.evaluate, neurobust.load; assert 'lightning' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 0
