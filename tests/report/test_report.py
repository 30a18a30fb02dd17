import csv
import io
import json
import re
from html.parser import HTMLParser

import pytest
import torch
from markdown_it import MarkdownIt

from neurobust import InputError, Report, evaluate
from neurobust.evaluation import Subject
from neurobust.report import Comparison, Finding, tables
from tests.miniature import Linear
from tests.records import MARKUP, draw_no_charts, edits, is_escaped

NASTY = "=1+1 <b>bold</b> | & _x_ \\input{y} 5%"
PRETRAINING = {"images": 6400, "seconds": 7200.0, "cpu_seconds": 14000.4, "sources": {}}
COST = {"images": 12800, "seconds": 1.26, "cpu_seconds": 2.5, "sources": {"pretraining": PRETRAINING, "other": None}}


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    draw_no_charts(monkeypatch)


def run(seed=0, name="linear", eps=0.02, **settings):
    torch.manual_seed(0)
    problem = Linear().problem(30)
    torch.manual_seed(seed)
    subject = Subject(name, class_names=[NASTY, "plain"])
    return evaluate(Linear(noise=0.01), *problem, "pgd", eps=eps, subject=subject, **settings)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_a_saved_report_opens_whole(tmp_path):
    report = run(eps_sweep=[0.01])
    report.save(tmp_path / "first")
    loaded = Report.load(tmp_path / "first")
    assert loaded.record == report.record
    assert loaded.save(tmp_path / "second").read_bytes() == (tmp_path / "first" / "report.html").read_bytes()


def test_the_page_needs_no_other_file_leads_with_the_verdict_and_keeps_names_as_text(tmp_path):
    report = run(name=NASTY, eps_sweep=[0.01])
    report.findings.append(Finding(seen="A warning."))
    page = Page(report.save(tmp_path))
    assert page.links and all(link.startswith("data:image/png") for link in page.links)
    assert "svg" in page.tags and not page.tags & {"script", "link"}
    assert NASTY in page.text and "bold" not in page.text
    order = [
        f"{report.robust_accuracy:.1%}",
        "Findings",
        "A warning.",
        "Attacks",
        "Decision rules",
        "Curves",
        "Classes",
    ]
    assert sorted(order, key=page.text.index) == order


def test_a_finding_is_one_paragraph_on_the_page_in_the_terminal_and_in_the_file(tmp_path):
    report = run()
    place = {"module": "head.gate (Gate)", "source": "net.py:7", "code": "    return (x > 0).float()  # <b>\n"}
    report.findings.append(Finding(kind="step", seen="A step\nhides it.", **place, bypassed="0% left.", advice="Stop."))
    report.notes.append("Dropout was left on.")
    paragraph = (
        "A step hides it. This happens in head.gate (Gate), at net.py:7, in the line `return (x > 0).float() # <b>`. "
        "0% left. Stop."
    )
    assert {paragraph, "Dropout was left on."} <= set(Page(report.save(tmp_path)).text)
    assert " ".join(repr(report).split()).endswith(f"WARNING: {paragraph} Note: Dropout was left on.")
    loaded = Report.load(tmp_path)
    assert (loaded.findings, loaded.notes) == (report.findings, report.notes)
    assert loaded.warnings == loaded.record["warnings"] == [paragraph]


def test_seeds_share_a_row_and_other_settings_do_not(cli, tmp_path):
    reports = [run(0, NASTY), run(1, NASTY), run(2, NASTY), run(0, "other"), run(0, "other", eps=0.01)]
    for number, report in enumerate(reports):
        report.save(tmp_path / "runs" / str(number))
    cli("report", "runs", "runs/0")
    folder = tmp_path / "runs" / "comparison"
    with (folder / "table.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    robust = 100 * torch.tensor([report.robust_accuracy for report in reports[:3]])
    found = {(row["model"], row["threat"], row["runs"]) for row in rows}
    assert found == {("'" + NASTY, "Linf 0.02", "3"), ("other", "Linf 0.02", "1"), ("other", "Linf 0.01", "1")}
    (seeds,) = (row for row in rows if row["runs"] == "3")
    assert (float(seeds["robust %"]), float(seeds["robust % deviation"])) == pytest.approx(
        (robust.mean().item(), robust.std().item())
    )
    assert f"{robust.mean():.1f} ± {robust.std():.1f}" in cli.output
    markdown, latex = ((folder / name).read_text(encoding="utf-8") for name in ("table.md", "table.tex"))
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()}) == 1
    assert r"\<b\>" in markdown
    assert r"\& \_x\_ \textbackslash{}input\{y\} 5\%" in latex
    assert NASTY in Page(folder / "report.html").text


def test_the_page_states_the_cost_of_each_stage_of_training_if_it_is_known(tmp_path):
    report = run()
    assert "Cost of training" not in Page(report.save(tmp_path)).text
    report.typed.model.training_cost = {**COST, "sources": {"classifier": COST}}
    text = "|".join(filter(str.strip, Page(report.save(tmp_path)).text))
    assert (
        "this model|12,800|1.3|2.5|its classifier|12,800|1.3|2.5|"
        "its classifier's pretraining|6,400|7,200.0|14,000.4|its classifier's other|unknown|unknown|unknown"
    ) in text


def test_noise_on_the_logits_alone_leaves_the_gradients_in_agreement(tmp_path):
    report = run()
    assert report.gradient_agreement == pytest.approx(1, abs=1e-3)
    assert "at one image, is 1.00." in report.save(tmp_path).read_text(encoding="utf-8")


def test_unnamed_models_with_other_weights_are_not_taken_for_seeds():
    assert len(Comparison([run(0, None), run(1, None)]).rows) == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "not a whole neurobust report"),
        (lambda text: "", "not a whole neurobust report"),
        (lambda text: '[{"tests": 3}]', "not a whole neurobust report"),
        (lambda text: "[" * 100_000, "not a whole neurobust report"),
        (lambda text: text.replace('"per_class"', '"other"'), "not a whole neurobust report"),
        (lambda text: json.dumps({**json.loads(text), "format_version": 99}), "Upgrade"),
    ],
)
def test_a_bad_report_is_named(edit, message, tmp_path):
    run().save(tmp_path)
    (tmp_path / "report.json").write_text(edit((tmp_path / "report.json").read_text()))
    with pytest.raises(InputError, match=rf"report\.json .*{message}"):
        Comparison.find([tmp_path])


def test_details_average_each_attack_and_each_level_of_noise_over_seeds(tmp_path):
    reports = [run(seed, NASTY, noise_sweep=[0.1, 0.3]) for seed in (0, 1)]
    for report, logged in zip(reports, (0.2, 0.4), strict=True):
        report.typed.attacks[0].name, report.typed.attacks[0].logged_accuracy = NASTY, logged
    comparison = Comparison(reports)
    assert [row["runs"] for row in comparison.rows] == [2]
    assert comparison.rows[0]["as logged %"] == pytest.approx((30, 200**0.5))
    noisy = [report.record["curves"]["noise"][1]["accuracy"]["value"] for report in reports]
    (row,) = (row for row in comparison.details if row["figure"] == "noise 0.3")
    assert row["accuracy %"].mean == pytest.approx(50 * sum(noisy))
    page = Page(comparison.save(tmp_path))
    assert "Accuracy under Gaussian noise" in page.text and "bold" not in page.text
    assert f"'{NASTY},'{NASTY},2," in (tmp_path / "details.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_by_a_windows_editor_opens(encoding, tmp_path):
    record = run(name="modèle").record
    text = json.dumps(record, indent=1, ensure_ascii=False)
    (tmp_path / "report.json").write_text(text, encoding=encoding, newline="\r\n")
    assert Report.load(tmp_path).record == record


def test_no_edited_field_becomes_markup_or_a_traceback(tmp_path):
    report = run(eps_sweep=[0.01], steps_sweep=[1], noise_sweep=[0.1])
    report.findings.append(Finding(seen="A warning."))
    report.corruptions = [{"kind": "fog", "severity": 1, "images": 4, "accuracy": {"value": 0.5, "low": 0, "high": 1}}]
    report.typed.attacks[0].logged_accuracy = 0.2
    report.typed.model.training_cost = COST
    path, shown = tmp_path / "edited.json", set()
    for field, text in edits(report.record, [MARKUP, float("nan"), 10**400]):
        path.write_text(text)
        try:
            edited = Report.load(path)
        except InputError as error:
            assert str(path) in str(error)
            continue
        comparison = Comparison([edited, Report(edited.typed.model_copy(update={"seed": -1}))])
        page = comparison._html().decode()
        assert is_escaped(page) and "\x1b" not in f"{edited}{comparison}", field
        shown |= {field} if "&lt;x-" in page else set()
    assert {("gallery", 0, "clean"), ("per_class", 0, "name"), ("findings", 0, "seen"), ("suite",)} <= shown


def test_a_name_from_a_file_system_that_is_not_utf_8_is_saved(tmp_path):
    report = run(name=b"caf\xe9".decode(errors="surrogateescape"))
    assert "caf?" in Page(report.save(tmp_path)).text
    assert "caf?" in Page(Comparison([report]).save(tmp_path)).text
    assert repr(report).encode().startswith(b"caf ,")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("@a", "'@a"),
        ("\x01=1+1", "' =1+1"),
        ("\uff1d1+1", "'\uff1d1+1"),
        ('a;"=1+1', "a;'\"=1+1"),
        ("a\n-1", "a -1"),
        ("ResNet-18; small", "ResNet-18; small"),
    ],
)
def test_no_csv_cell_starts_a_formula(name, cell):
    assert list(csv.reader(io.StringIO(tables.as_csv([{"model": name}])))) == [["model"], [cell]]


@pytest.mark.parametrize("name", [NASTY, "![a](b) `c` ~~d~~ &amp; $e$ \\", "www.example.org"])
def test_markdown_renders_a_name_as_it_is(name):
    text = tables.as_markdown([{"model": name}])
    _, cell = (token for token in MarkdownIt().enable(["table", "strikethrough"]).parse(text) if token.type == "inline")
    assert [(part.type, part.content) for part in cell.children] == [("text", name)]
    assert "www." not in text  # GitHub would link it


def test_latex_forms_no_ligature_from_a_name():
    assert r"-{}-fit a-{}-{}-b !\textasciigrave{} \\" in tables.as_latex([{"settings": "--fit a---b !`"}])
