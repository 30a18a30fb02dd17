"""The self-contained HTML page."""

from collections.abc import Mapping, Sequence
from functools import cache

import yaml
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template

from neurobust.report import tables


@cache
def template(package: str, name: str) -> Template:
    """A page of that package. It may extend `base.html` and import the macros beside it, and escapes every value."""
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("neurobust.report", ".")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        interval=tables.percent,
        percent="{:.1%}".format,
        count="{:,}".format,
        yaml=lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True),
        corruption_mean=tables.corruption_mean,
    )
    return environment.get_template(name)


def render(
    records: Sequence[tables.Record],
    rows: Sequence[tables.Row] = (),
    titles: Sequence[str] = (),
    details: Sequence[tables.Row] = (),
    noise: Mapping[str, Sequence[tuple[float, float]]] | None = None,
) -> str:
    """A section for each record, after the comparison if there is one: its tables, and each model's noise curve."""
    titles = titles or [record["name"] for record in records]
    page = template("neurobust.report", "page.html")
    return page.render(records=records, rows=rows, titles=titles, details=details, noise=noise)
