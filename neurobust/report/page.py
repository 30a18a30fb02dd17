"""The self-contained HTML page."""

from collections.abc import Mapping, Sequence
from functools import cache

import yaml
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template

from neurobust.report import tables


@cache
def _template(package: str, name: str) -> Template:
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("neurobust.report", ".")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        interval=tables.percent,
        percent="{:.1%}".format,
        count="{:,}".format,
        yaml=lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True),
        corruption_mean=tables.corruption_mean,
        training_stages=tables.training_stages,
    )
    return environment.get_template(name)


def fill(package: str, name: str, **values: object) -> str:
    """A template of that package, with every value escaped. It may extend `base.html` and use the macros beside it."""
    text = _template(package, name).render(values)
    return text.encode(errors="replace").decode()  # a name may hold bytes of a file name that are not UTF-8


def render(
    records: Sequence[tables.Record],
    rows: Sequence[tables.Row] = (),
    titles: Sequence[str] = (),
    details: Sequence[tables.Row] = (),
    noise: Mapping[str, Sequence[tuple[float, float]]] | None = None,
) -> str:
    """A section for each record, after the comparison if there is one: its tables, and each model's noise curve."""
    titles = titles or [record["name"] for record in records]
    return fill(
        "neurobust.report", "page.html", records=records, rows=rows, titles=titles, details=details, noise=noise
    )
