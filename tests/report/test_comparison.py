"""What a comparison concludes, and what it exports."""

import csv
import shutil
from xml.etree import ElementTree

import pypdfium2
import pytest

from neurobust import InputError, Report
from neurobust.report import Comparison
from neurobust.report.record import Estimate
from tests.paths import FIXTURES, ROOT
from tests.records import built, curve, draw_no_charts, shares


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_cifar_records_give_one_ranked_row_for_each_model_with_its_lowest_figure():
    folders = [ROOT / "results" / "cifar10", FIXTURES / "unattacked"]
    comparison = Comparison.find(folders)
    records = [Report.load(path).typed for folder in folders for path in folder.rglob("report.json")]
    assert sorted(row["model"] for row in comparison.rows) == sorted({run.name for run in records})
    attacked = [row for row in comparison.rows if row["robust %"]]
    for row in attacked:
        lowest = min(run.headline.robust.value for run in records if run.name == row["model"] and run.attacks)
        assert row["robust %"].mean == pytest.approx(100 * lowest)
    assert attacked == sorted(attacked, key=lambda row: -row["robust %"].mean) == comparison.rows[: len(attacked)]
    assert {row["warnings"] for row in comparison.rows[len(attacked) :]} == {"not checked"}
    assert comparison.conclusion.startswith(f"{attacked[0]['model']} leads at Linf 8/255")


@pytest.mark.parametrize(
    ("rival", "sentence"),
    [
        ({"correct": shares(44)}, "A paired test on the same 100 images supports that lead (p = 0.031)."),
        ({"correct": shares(44)[::-1]}, "does not support that lead (p = 0.606)."),
        ({"correct": shares(44), "images_digest": "others"}, "no paired test, because the two figures are not from"),
        ({"correct": shares(5, 90)}, "not from the same images. The two intervals do not overlap."),
        ({"correct": shares(44), "per_image": None}, "holds no result for each image"),
        ({"correct": shares(44), "images_digest": None}, "does not say which images it used"),
        ({"correct": shares(50)}, "No model leads at Linf 8/255: b and a tie"),
        ({"correct": shares(44), "stopped": "interrupted"}, "The evaluation of b is unfinished."),
        ({"correct": shares(44), "effort": 0.1}, "from audit, and the next from audit at effort 0.1."),
    ],
)
def test_the_opening_says_who_leads_and_what_supports_it(rival, sentence):
    comparison = Comparison([built("b", **rival), built("a", shares(50))])
    assert sentence in comparison.conclusion
    assert sentence in " ".join(repr(comparison).split())
    assert comparison.conclusion.startswith("No model" if "tie" in sentence else "a leads at Linf 8/255")


def test_the_test_is_on_the_lowest_figures_and_names_a_rival_that_it_cannot_separate():
    flattering = built("b", shares(90), "pgd")
    comparison = Comparison([flattering, built("b", shares(44)), built("a", shares(50)), built("c", shares(43)[::-1])])
    assert [(row["model"], row["attacks"]) for row in comparison.rows] == [(name, "audit") for name in "abc"]
    assert "(p = 0.031). It does not support the lead over c." in comparison.conclusion


def test_seeds_are_averaged_image_by_image_and_do_not_narrow_the_interval():
    comparison = Comparison([built("a", shares(40)), built("a", shares(60), seed=1), built("b", shares(40))])
    interval = Estimate.of(0.5, 100)
    assert comparison.rows[0]["robust %"] == pytest.approx((50, 200**0.5, 100 * interval.low, 100 * interval.high))
    assert comparison.rankings[0].tests[1] == pytest.approx((10, 2 / 2**20))


def test_other_budgets_targets_and_rounding_are_ranked_apart():
    targeted = {"threat": {"targeted": True}, "target_success": Estimate.of(0.3, 2)}
    rows = Comparison([built(), built(eps=4), built(**targeted), built(threat={"quantize": True})]).rows
    threats = ["Linf 4/255", "Linf 8/255", "Linf 8/255, 8-bit images", "Linf 8/255, targeted"]
    assert [(row["model"], row["rank"], row["threat"]) for row in rows] == [("net", 1, each) for each in threats]
    assert rows[-1]["target success %"].mean == 30


def test_a_run_that_was_stopped_before_any_attack_does_not_lead():
    rows = Comparison([built("cut", shares(100), attacks=[], stopped="time limit"), built("whole", shares(5))]).rows
    assert [(row["model"], bool(row["robust %"])) for row in rows] == [("whole", True), ("cut", False)]
    assert (rows[1]["attacks"], rows[1]["warnings"]) == ("audit, unfinished (time limit)", "not checked")


def test_reports_of_every_format_compare_and_keep_the_columns_and_figures_of_their_release(tmp_path, monkeypatch):
    draw_no_charts(monkeypatch)
    shutil.copytree(FIXTURES / "format-2", tmp_path / "runs")
    steady = Report.load(tmp_path / "runs" / "steady").typed
    built("new", shares(11, 12), threat=steady.threat.model_dump(), data=steady.data).save(tmp_path / "runs" / "new")
    oldest = Report.load(FIXTURES / "report-format-1-full.json")
    oldest.typed.name = "oldest"
    oldest.save(tmp_path / "runs" / "oldest")
    comparison = Comparison.find([tmp_path / "runs"])
    assert "for steady. There is no paired test, because a report from an earlier release" in comparison.conclusion
    rows = {row["model"]: row for row in table(comparison.save(tmp_path).with_name("table.csv"))}
    assert len(rows) == 4
    for old in table(FIXTURES / "format-2" / "comparison" / "table.csv"):
        kept = {key: value for key, value in old.items() if key != "attacks"}
        assert kept.items() <= rows[old["model"]].items() and rows[old["model"]]["attacks"].startswith(old["attacks"])


def test_the_exports_are_ready_for_a_paper(tmp_path):
    name = r"_a $\x$ & b"
    sweep = {"eps": curve({0: 1, 4 / 255: 0.7, 8 / 255: 0.5})}
    Comparison([built(name, shares(50), curves=sweep), built("c", shares(20))]).save(tmp_path)
    assert (tmp_path / "table.tex").read_text(encoding="utf-8").splitlines()[1:] == [
        r"\begin{tabular}{lrrlr}",
        r"\toprule",
        r"model & clean \% & robust \% & attacks & images \\",
        r"\midrule",
        r"\multicolumn{5}{l}{\emph{$\ell_{\infty}$ 8/255: CIFAR-10, test}} \\",
        r"\_a \$\textbackslash{}x\$ \& b & 100.0 {\scriptsize (96.3--100.0)} & 50.0 {\scriptsize (40.4--59.6)}"
        r" & audit & 100 \\",
        r"c & 100.0 {\scriptsize (96.3--100.0)} & 20.0 {\scriptsize (13.3--28.9)} & audit & 100 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    charts = tmp_path / "charts"
    stems = ("ranking-1", "budget-1", "run-1-budget")
    assert {path.name for path in charts.iterdir()} == {f"{stem}.{kind}" for stem in stems for kind in ("pdf", "svg")}
    for stem in stems[:2]:
        assert name in ElementTree.parse(charts / f"{stem}.svg").getroot().itertext()
        assert name in pypdfium2.PdfDocument((charts / f"{stem}.pdf").read_bytes())[0].get_textpage().get_text_range()


def test_saving_again_removes_only_the_charts_of_the_earlier_page(tmp_path, monkeypatch):
    draw_no_charts(monkeypatch)
    Comparison([built(), built(eps=4)]).save(tmp_path)
    (tmp_path / "charts" / "mine.svg").touch()
    Comparison([built()]).save(tmp_path)
    assert {path.name for path in (tmp_path / "charts").iterdir()} == {"ranking-1.svg", "mine.svg"}


def test_nothing_to_compare_is_said():
    with pytest.raises(InputError, match="no reports"):
        Comparison([])


def test_targeted_runs_are_chosen_ranked_and_tested_by_their_success(monkeypatch):
    def aimed(name, right, reached, suite="audit"):
        columns, success = {"reached": shares(reached)[::-1]}, Estimate.of(reached / 100, 100)
        return built(name, shares(right), suite, threat={"targeted": True}, columns=columns, target_success=success)

    draw_no_charts(monkeypatch)
    comparison = Comparison([aimed("a", 30, 5, "pgd"), aimed("a", 60, 40), aimed("b", 20, 34)])
    assert [(row["model"], row["target success %"].mean) for row in comparison.rows] == [("b", 34), ("a", 40)]
    assert "b leads at Linf 8/255, targeted, with a target success of at least 34.0%" in comparison.conclusion
    assert "supports that lead (p = 0.031)" in comparison.conclusion
    assert list(list(comparison.sections())[1].table[0])[:2] == ["model", "target success %"]
    assert "robust accuracy is" not in comparison._repr_html_()
