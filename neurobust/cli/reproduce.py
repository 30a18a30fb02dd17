"""`reproduce`: runs the commands behind a paper's table, and sets our figures beside the paper's."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from neurobust.cli.steps import Step, last_step
from neurobust.errors import InputError
from neurobust.papers import Figure, Model
from neurobust.report import Comparison, Report, tables
from neurobust.report.page import RecordPage
from neurobust.runtime.settings import at_least, one_of
from neurobust.storage.files import new_folder
from opl import paper as opl
from pcdefense import paper as pcnet

TABLES = opl.TABLES | pcnet.TABLES


def _words(name: str, text: str) -> list[str]:
    """Quotes group words. A backslash stands for itself, as in a path on Windows."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        return list(words)
    except ValueError as error:
        raise InputError(f"--{name} cannot be split into arguments: {error}.") from error


def _stages(*models: Model | None) -> Iterator[str]:
    for model in filter(None, models):
        yield from (model.stage, *_stages(model.source))


def _further(table: str, changes: Mapping[str, str]) -> dict[str, list[str]]:
    """The user's arguments by step. It refuses those that no step of this table would get."""
    stages = {stage for each in TABLES[table] for stage in _stages(each.model, each.evaluation.source)}
    for name, text in changes.items():
        if text and name not in ("fit", "validate", *stages):
            known = ", ".join(f"--{stage}" for stage in sorted(stages))
            raise InputError(f"{table} has no step for --{name}. Its training takes {known} or --fit.")
    return {name: _words(name, text) for name, text in changes.items()}


def _row(figure: Figure, pages: Sequence[RecordPage], changes: str) -> tables.Row:
    measured = [each[figure.name] for page in pages if figure.name in (each := figure.evaluation.read(page.typed))]
    checked = [page for page in pages if isinstance(page, Report) and page.typed.checked]
    return {
        "model": figure.model.name,
        "evaluation": figure.evaluation.name,
        "figure": figure.name,
        "paper": figure.paper,
        f"ours {figure.unit}": tables.spread(each.value / 100 for each in measured),
        "runs": len(measured),
        "images": measured[0].images if measured else None,
        "warnings": sum(len(report.warnings) for report in checked) if checked else None,
        "settings": changes or None,
    }


def _save(rows: Sequence[tables.Row], pages: Mapping[Step, RecordPage], folder: Path) -> None:
    """Reports are compared on one page. Any other kind keeps its own."""
    tables.save(rows, folder / "paper")
    print(f"\nTable: {folder / 'paper.md'}")
    if reports := [page for page in pages.values() if isinstance(page, Report)]:
        print(f"Report: {Comparison(reports).save(folder)}")
    for step, page in pages.items():
        if not isinstance(page, Report):
            print(f"{page.kind.capitalize()}: {page.save(folder / step.folder.name)}")


def reproduce(
    table: str, out: str | None, data_root: str | None, seeds: int | None, changes: Mapping[str, str], dry_run: bool
) -> None:
    """Runs, or with `dry_run` only lists, the steps that have not finished, and prints the table."""
    one_of(TABLES, table=table)
    at_least(1, seeds=seeds)
    paper, _, name = table.partition("/")
    data = [] if data_root is None else ["--data.root", str(Path(data_root).expanduser().resolve())]
    root, further = Path(f"runs/{paper}" if out is None else out).expanduser(), _further(table, changes)
    validations = {
        each: [last_step(each, k, root, data, further) for k in range(seeds or each.seeds)] for each in TABLES[table]
    }
    lasts = {step: figure for figure, steps in validations.items() for step in steps}
    waiting = {step.folder: step for last in lasts for step in last.outstanding()}
    for number, step in enumerate(waiting.values(), 1):
        print(f"# {number} of {len(waiting)}\n{step}", flush=True)
        if not dry_run:
            step.run()

    pages = {step: page for step in lasts if (page := step.report)}
    for step, page in pages.items():
        if isinstance(page, Report):
            page.typed.name = lasts[step].model.name
    changed = " ".join(f"--{option} {shlex.quote(text)}" for option, text in changes.items() if text)
    rows = tables.without_empty_columns(
        [_row(each, [pages[step] for step in steps if step in pages], changed) for each, steps in validations.items()]
    )
    print(f"\n{tables.as_text(rows)}")
    if changed:
        print(f"\nOurs are not at the paper's settings: {changed}")
    if not dry_run:
        _save(rows, pages, new_folder(root / name))
