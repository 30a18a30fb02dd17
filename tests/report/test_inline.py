"""What a notebook shows of reports and images."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image

from neurobust import InputError, Report
from neurobust.report import Comparison, ImageRows
from pcdefense import StudyReport
from tests.paths import FIXTURES
from tests.records import draw_each_chart_once


def shown(result):
    """The tags with their attributes, and the texts."""
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, more: tags.append((tag, dict(more))), texts.append
    parser.feed(result._repr_html_())
    return tags, [text for text in texts if text.strip()]


def test_each_result_is_its_saved_page_in_a_frame_that_runs_no_script(tmp_path, monkeypatch):
    draw_each_chart_once(monkeypatch)
    report = Report.load(FIXTURES / "format-1")
    report.typed.name = '"></iframe><b>$x$ &amp;'
    for result in (report, Comparison([report]), StudyReport.load(FIXTURES / "study-format-1.json")):
        ((tag, frame),), texts = shown(result)
        assert (tag, frame["sandbox"], texts) == ("iframe", None, [])
        page = frame["srcdoc"].replace('<base href="about:srcdoc">', "")
        assert page == result.save(tmp_path).read_text(encoding="utf-8") != frame["srcdoc"]


def test_rows_show_each_image_above_its_class_with_names_as_text():
    stored = torch.tensor([[[[255, 0]]], [[[7, 100]]]], dtype=torch.uint8)
    rows = {"<b>": stored, "too bright": (2.0 * stored[:1].flip(3)).requires_grad_()}
    tags, texts = shown(ImageRows(rows, torch.nn.Flatten(), ["<i>", "$x$"]))
    assert texts == ["<b>", "<i>", "$x$", "too bright", "$x$"]
    files = [io.BytesIO(base64.b64decode(more["src"].partition(",")[2])) for tag, more in tags if tag == "img"]
    assert [np.array(Image.open(file)).tolist() for file in files] == [[[255, 0]], [[7, 100]], [[0, 255]]]
    assert shown(ImageRows(rows))[1] == list(rows)


def test_a_row_must_be_a_batch():
    with pytest.raises(InputError, match=r"clean must have shape .* not \(1, 4, 4\)"):
        ImageRows({"clean": torch.rand(1, 4, 4)})
