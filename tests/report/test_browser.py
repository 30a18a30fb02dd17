"""The pages in Chromium, opened from files. NEUROBUST_TEST_BROWSER names one that is not on PATH."""

import os
import re
import shutil

import numpy as np
import pypdfium2
import pytest
from playwright.sync_api import sync_playwright

from neurobust.report import Comparison
from tests.records import attack, built, curve, example, shares

FOUND = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
BROWSER = os.environ.get("NEUROBUST_TEST_BROWSER") or next(filter(None, FOUND), None)
LONG = "timm/vit_base_patch16_clip_224.laion2b_ft_in12k_in1k_adversarially_finetuned"
pytestmark = pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page()
        page.set_default_timeout(15_000)
        yield page


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """The address of a report and that of a comparison, each moved away from all its other files."""
    folder = tmp_path_factory.mktemp("pages")
    report = built(
        LONG,
        shares(50),
        classes=12,
        attacks=[attack(f"stage number {k}", 1 - k / 120) for k in range(1, 61)],
        curves={"eps": curve({0: 1, 3 / 255: 0.7, 8 / 255: 0.5})},
        gallery=[example(k) for k in range(30)],
    )
    for name, result in (("report", report), ("comparison", Comparison([report, built("rival", shares(20))]))):
        result.save(folder / "first").rename(folder / f"{name}.html")
        shutil.rmtree(folder / "first")
    return {name: (folder / f"{name}.html").as_uri() for name in ("report", "comparison")}


def test_links_lead_to_each_report_and_back_after_a_move(browser, pages):
    browser.goto(pages["comparison"])
    for name, figure in (("rival", "20.0%"), (LONG, "50.0%")):
        browser.locator("table").first.get_by_role("link", name=name).click()
        assert browser.locator("h1:visible").all_inner_texts() == [name]
        assert browser.locator(".verdict:visible strong").first.inner_text() == figure
        browser.get_by_role("link", name="Back to the comparison").click()
        assert browser.locator("h1:visible").all_inner_texts() == ["Robustness compared"]
    assert browser.evaluate("[...document.links].every(link => document.querySelector(link.getAttribute('href')))")


@pytest.mark.parametrize("kind", ["report", "comparison"])
def test_on_a_phone_each_name_is_seen_with_its_figure(browser, pages, kind):
    browser.set_viewport_size({"width": 390, "height": 800})
    browser.goto(pages[kind])
    browser.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert browser.evaluate("document.documentElement.scrollWidth") == 390
    edges = """cells => cells.map(cell => cell.getBoundingClientRect()).map(box => [box.left, box.right])"""
    figures = browser.locator("main td:nth-child(2)")
    assert all(re.match(r"\d+\.\d", text) for text in figures.all_inner_texts()) and figures.count() > 5
    assert np.max(figures.evaluate_all(edges)) <= 390 - 16
    browser.evaluate("document.querySelectorAll('.scroll').forEach(each => each.scrollLeft = 1000)")
    assert np.min(browser.locator("main td:first-child").evaluate_all(edges)) >= 15


def test_axes_have_round_ticks_in_255ths(browser, pages):
    browser.goto(pages["report"])
    texts = browser.locator("svg text").all_text_contents()
    assert texts[:6] == ["0", "2/255", "4/255", "6/255", "8/255", "Linf budget"]
    assert texts[6:12] == ["0%", "20%", "40%", "60%", "80%", "100%"]


def test_in_print_bars_show_headers_repeat_and_captions_stay_with_their_images(browser, pages):
    browser.goto(pages["report"])
    sheets = list(pypdfium2.PdfDocument(browser.pdf(format="A4", print_background=False)))
    texts = [sheet.get_textpage().get_text_range() for sheet in sheets]
    with_attacks = [text for text in texts if re.search(r"stage number \d+ \d", text)]
    assert len(with_attacks) > 1 and all("backward seconds" in text for text in with_attacks)
    pictures = [len(list(sheet.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))) for sheet in sheets]
    assert sum(pictures) == 90 > max(pictures)
    assert pictures == [3 * text.count("seen as") for text in texts] == [3 * text.count("16x") for text in texts]
    (classes,) = (sheet for sheet, text in zip(sheets, texts, strict=True) if "class 11" in text)
    blue = (np.array(classes.render().to_pil().convert("RGB")) == (0x2F, 0x76, 0xE0)).all(2)
    assert (blue.sum(1) > 50).sum() >= 12 * 4  # rows of pixels that cross a bar
