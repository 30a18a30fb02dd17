"""`reproduce`: runs the commands behind a paper's table, and sets our figures beside the paper's."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from neurobust.cli.steps import Step
from neurobust.errors import InputError
from neurobust.report import Comparison, Report, tables
from neurobust.report.grouping import figures_of
from neurobust.runtime.settings import at_least, one_of
from neurobust.storage.files import new_folder
from opl.paper import TABLES, Figure, Model


def _validation(figure: Figure, seed: int, root: Path, data: list[str], further: Mapping[str, list[str]]) -> Step:
    """The last step of a figure. `data` says where the data is, and `further` has the user's arguments by step."""

    def fit(stage: str, arguments: str, *more: str | Step) -> Step:
        given = (*data, "--seed_everything", str(seed), *further["fit"], *further[stage])
        return Step(root, stage, ("fit", *arguments.split(), *more, *given))

    def trained(model: Model) -> Step:
        if model.pretrain is None:
            return fit("finetune", model.finetune)
        return fit("finetune", model.finetune, "--model.pretrained", fit("pretrain", model.pretrain))

    words: list[str | Step] = ["validate", "--ckpt_path", trained(figure.model), *figure.evaluation.arguments.split()]
    if figure.evaluation.source is not None:
        words.append(trained(figure.evaluation.source))
    return Step(root, "validate", (*words, *further["validate"]))


def _words(name: str, text: str) -> list[str]:
    """Quotes group words. A backslash stands for itself, as in a path on Windows."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        return list(words)
    except ValueError as error:
        raise InputError(f"--{name} cannot be split into arguments: {error}.") from error


def _row(figure: Figure, reports: Sequence[Report], changes: str) -> tables.Row:
    measured = [each[figure.name] for report in reports if figure.name in (each := figures_of(report.typed))]
    checked = any(report.typed.checked for report in reports)
    return {
        "model": figure.model.name,
        "evaluation": figure.evaluation.name,
        "figure": figure.name,
        "paper": figure.paper,
        "ours %": tables.spread(measured),
        "runs": len(measured),
        "images": reports[0].typed.data.images if reports else None,
        "warnings": sum(len(report.warnings) for report in reports) if checked else None,
        "settings": changes or None,
    }


def reproduce(
    table: str, out: str, data_root: str | None, seeds: int | None, changes: Mapping[str, str], dry_run: bool
) -> None:
    """Runs, or with `dry_run` only lists, the steps that have not finished, and prints the table."""
    one_of(TABLES, table=table)
    at_least(1, seeds=seeds)
    data = [] if data_root is None else ["--data.root", str(Path(data_root).expanduser().resolve())]
    root, further = Path(out).expanduser(), {name: _words(name, text) for name, text in changes.items()}
    validations = {
        each: [_validation(each, k, root, data, further) for k in range(seeds or each.seeds)] for each in TABLES[table]
    }
    waiting = {step.folder: step for steps in validations.values() for last in steps for step in last.outstanding()}
    for number, step in enumerate(waiting.values(), 1):
        print(f"# {number} of {len(waiting)}\n{step}", flush=True)
        if not dry_run:
            step.run()

    changed = " ".join(f"--{name} {shlex.quote(text)}" for name, text in changes.items() if text)
    rows, reports = [], {}
    for figure, steps in validations.items():
        for step in steps:
            if step not in reports and (report := step.report):
                report.typed.name, reports[step] = figure.model.name, report
        rows.append(_row(figure, [reports[step] for step in steps if step in reports], changed))
    rows = tables.without_empty_columns(rows)
    print(f"\n{tables.as_text(rows)}")
    if changed:
        print(f"\nOurs are not at the paper's settings: {changed}")
    if not dry_run:
        folder = new_folder(root / table.rpartition("/")[2])
        tables.save(rows, folder / "paper")
        print(f"\nReport: {Comparison(list(reports.values())).save(folder)}")
