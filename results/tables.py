"""Rewrites the tables of the README and the manual, and their figure, from the records in this folder.

python results/tables.py

A table stands between `<!-- table NAME -->` and `<!-- end -->`. NAME is a key of `TABLES`.
"""

import re
from pathlib import Path

import audit_tables
import opl_figure
import opl_tables
import purifier_tables
import speed_tables

from neurobust.report.tables import as_markdown

ROOT = Path(__file__).parents[1]
TABLES = audit_tables.TABLES | opl_tables.TABLES | purifier_tables.TABLES | speed_tables.TABLES
_MARKED = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if _MARKED.search(page.read_text(encoding="utf-8"))
]


def rewritten(page: Path) -> str:
    text = page.read_text(encoding="utf-8")
    return _MARKED.sub(lambda found: f"{found[1]}\n{as_markdown(TABLES[found[2]]())}\n{found[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
    opl_figure.save(ROOT / "docs" / "chaos.png")
