from xml.etree import ElementTree

import matplotlib
import pytest

from neurobust.report.charts import Chart

NAMES = ["$x^2$", r"$\nosuch$", "<b>&amp;", "猫"]


@pytest.mark.filterwarnings("error")
def test_a_chart_keeps_names_as_text_and_ignores_the_users_matplotlib_settings():
    chart = Chart("$a$ <i>", "b\x1b", [("errors", [(name, 0.5) for name in NAMES])], bars=True)
    svg = chart.__html__()
    assert {*NAMES, "$a$ <i>", "b ", "100%"} <= set(ElementTree.fromstring(svg).itertext())
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert chart.__html__() == svg
