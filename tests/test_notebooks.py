"""The notebooks hold no logic and no outputs, and run offline at a small size."""

import ast
import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.paths import ROOT

FOLDER = ROOT / "notebooks"
FEW = {"attacked_images": 1, "effort": 0.001}
# For each notebook: the values that replace its sizes, and the pictures, pages and rows of images that it shows.
RUNS = {
    "1-opl": (FEW | {"channels": 2, "pretraining_steps": 1, "fine_tuning_steps": 1}, ["png", "png", "png", "iframe"]),
    "2-purifier": (FEW | {"shown_images": 2, "studied_images": 1, "steps": 2}, ["table", "iframe", "iframe"]),
    "3-audit": (FEW | {"training_steps": 20}, ["iframe", "table", "iframe", "iframe"]),
}
OFFLINE = "import requests, urllib.request; urllib.request.urlopen = requests.Session.send = None"
LOGIC = (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.For, ast.While, ast.If, ast.IfExp, ast.Try, ast.comprehension)

each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def code_of(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kind_of(output):
    shown = output.get("data", {})
    start = re.match("<(iframe|table)", shown.get("text/html", ""))
    return "png" if "image/png" in shown else start and start[1]


@each_notebook
def test_a_notebook_starts_with_its_sizes_and_holds_no_logic_and_no_outputs(path):
    cells = code_of(nbformat.read(path, 4))
    assert {line.targets[0].id for line in ast.parse(cells[0].source).body} == set(RUNS[path.stem][0])
    for cell in cells:
        assert not cell.outputs and cell.execution_count is None
        tree = ast.parse(cell.source.removeprefix("%matplotlib inline"))
        assert not any(isinstance(node, LOGIC) for node in ast.walk(tree)), cell.source


@each_notebook
def test_a_notebook_runs_shows_its_results_and_leaves_no_file(path, tmp_path, tmp_path_factory, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # the user's own profiles and kernels stay out of it
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
    notebook, (sizes, expected) = nbformat.read(path, 4), RUNS[path.stem]
    code_of(notebook)[0].source = "\n".join([OFFLINE, *(f"{name} = {value}" for name, value in sizes.items())])
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    assert [kind for cell in code_of(notebook) for output in cell.outputs if (kind := kind_of(output))] == expected
    assert not list(tmp_path.iterdir())
