"""How the tables write their figures."""

import json
from pathlib import Path
from typing import Any

from neurobust.report.record import Estimate

HERE = Path(__file__).parent


def read(name: str) -> Any:
    """The record of that path under this folder."""
    return json.loads((HERE / f"{name}.json").read_bytes())


def percent(figure: Estimate | float) -> str:
    return f"{100 * (figure.value if isinstance(figure, Estimate) else figure):.1f}"


def with_interval(figure: Estimate) -> str:
    return f"{percent(figure)} ({percent(figure.low)} to {percent(figure.high)})"
