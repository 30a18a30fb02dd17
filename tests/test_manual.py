"""The manual's examples run, its links lead somewhere, and it covers the code. docs/architecture.md has the rules."""

import ast
import pkgutil
import re
import runpy
import shlex
import shutil
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path
from string import Template

import pytest
import timm
import torch
import yaml
from markdown_it import MarkdownIt
from PIL import Image

import neurobust
from neurobust.cli import _parser, main
from neurobust.inspection.rules import Rule
from tests.miniature import pixels
from tests.paths import FIXTURES, ROOT
from tests.test_public_names import SHOWN

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
# Commands on these pages run, unless they use OPL's networks. Others are parsed here; tests/cli runs every preset.
RUN = {"checkpoints", "configuration", "evaluation", "reports", "stock-models"}
TINY = {
    "fit": ["--data.batch_size", 8, "--trainer.limit_train_batches", 1, "--trainer.max_epochs", 2],
    "validate": ["--robustness.images", 2, "--robustness.effort", 0.01],
}


@cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page):
    return [token for token in tokens_of(page) if token.type == "fence"]


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = (tokens[place + 1].content for place, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def commands_in(script):
    """The words of each line, without the variables that it sets."""
    variables = {}
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        while words and re.match(r"\w+=", words[0]):
            variables.update([words.pop(0).split("=", 1)])
        if words:
            yield words


@pytest.fixture(scope="module")
def checkpoint(data_root, tmp_path_factory):
    """A CNN for MNIST that can be resumed, and looks for its data in `data`."""
    with chdir(tmp_path_factory.mktemp("fitted")), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        shutil.copytree(data_root / "MNIST", "data/MNIST")
        main(["fit", "-c", "baseline/cnn-mnist", "--trainer.max_epochs", "1"])
        return next(Path.cwd().rglob("last.ckpt"))


@pytest.fixture
def follow(cli, checkpoint, data_root, digits, monkeypatch, tmp_path):
    """Does what a page says, in an empty folder with stand-ins for what it assumes, and returns its namespace."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *_: create("test_resnet"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sys.path.append(str(tmp_path))
    modules = []

    def supply_files(text):
        for name in ("data", "DIR"):
            shutil.copytree(data_root, name)
        for name in ("Egyptian_cat", "espresso", "n03785016"):
            Path("photos", name).mkdir(parents=True)
            Image.fromarray(pixels(40, 50, 3)).save(f"photos/{name}/1.jpg")
        for name in set(re.findall(r"\w[\w/-]*\.(?:ckpt|pth?)\b", text)):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".pt"):
                torch.save({"weight": torch.zeros(1)}, name)
            elif name.endswith(".pth"):
                shutil.copy(FIXTURES / "akorn-n2.pt", name)
            else:
                shutil.copy(ROOT / "neurobust/assets/pcnet-mnist.ckpt" if "pc" in name.lower() else checkpoint, name)

    def command(words, cheap):
        if words[0] == "reproduce":
            cli(*words, "--dry_run")
        elif cheap:
            cli(*words, *TINY.get(words[0], ()))
        elif words[0] in ("fit", "validate", "flops"):
            with pytest.raises(SystemExit, match=r"^0$"):
                cli(*words, "--print_config")
        else:
            _parser().parse_args(words)

    def run(page):
        supply_files("\n".join(block.content for block in blocks_of(page)))
        names = dict(zip(("images", "labels"), digits.test[:4], strict=True))
        names |= {"neurobust": neurobust, "model": neurobust.load("cnn-mnist")}
        if page.stem == "opl":
            names["images"] = torch.rand(4, 3, 8, 8)
        for block in blocks_of(page):
            if file := re.match(r"# (\w+\.(?:py|yaml))\n", block.content):
                Path(file[1]).write_text(block.content, encoding="utf-8")
                modules.append(Path(file[1]).stem)
            elif block.info == "python":  # the padding makes a traceback give the page's own line
                exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)
            elif block.info == "yaml":
                assert isinstance(yaml.safe_load(block.content), dict)
            elif block.info == "bash":
                for words in commands_in(block.content):
                    if words[0] == "neurobust":
                        command(words[1:], page.stem in RUN and not any(word.startswith("opl") for word in words))
                    for script in (word for word in words if re.fullmatch(r"(benchmarks|results)/\S+\.(py|sh)", word)):
                        assert (ROOT / script).is_file()
            else:
                assert block.info in ("text", ""), f"{page.name} has a block of {block.info}, which nothing checks"
        return names

    yield run
    for name in modules:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "walkthrough"], ids=lambda page: page.stem)
def test_a_pages_examples_run(page, follow):
    follow(page)


def test_the_walkthrough_runs_and_shows_what_its_page_says(follow):
    page = DOCS / "walkthrough.md"
    names, text = follow(page), page.read_text(encoding="utf-8")
    shown = [float(figure) / 100 for figure in re.findall(r"robust: the worst case +([\d.]+)%", text)]
    assert [names[name].robust_accuracy for name in ("naive", "report")] == pytest.approx(shown, abs=0.035)
    (finding,) = names["report"].findings
    assert f"{finding.kind}\n{finding.source}\n{finding.code}\n" in text
    assert names["comparison"].conclusion.startswith("CNN leads")


def test_every_link_and_anchor_exists():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "neurobust/assets/README.md", *ROOT.glob("notebooks/*.ipynb")]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_each_kind_of_finding_has_a_section_with_its_cause_and_remedy():
    kinds, rules = set(), [Rule]
    for rule in rules:
        rules += rule.__subclasses__()
        kinds.add(getattr(rule, "kind", None))
    for folder in ("neurobust", "callbacks", "opl", "pcdefense"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Finding":
                    (kind,) = (each.value for each in node.keywords if each.arg == "kind")
                    kinds.add(None if isinstance(kind, ast.Attribute) else ast.literal_eval(kind))  # a rule's, or new
    _, *sections = (DOCS / "findings.md").read_text(encoding="utf-8").split("\n## ")
    assert {section.partition("\n")[0].lower() for section in sections} == kinds - {None}
    for section in sections:
        assert re.findall(r"^\*\*(.*?)\*\*", section, re.MULTILINE) == ["Seen.", "Cause.", "The audit", "Remedy."]


def test_the_reference_is_up_to_date_and_holds_every_name_that_a_release_has_shown():
    script = runpy.run_path(str(DOCS / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run: python docs/reference.py"
    listed = [found for _, _, found in script["public_names"]()]
    for package, names in SHOWN.items():
        for name in names.split():
            found = pkgutil.resolve_name(f"{package}.{name}")
            assert getattr(found, "__self__", found) in listed or not callable(found), name
