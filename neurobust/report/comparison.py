"""Many runs in one table, with mean and deviation over seeds."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from neurobust.errors import InputError
from neurobust.report import page, tables
from neurobust.report.grouping import grouped
from neurobust.report.inline import framed
from neurobust.report.record import Report
from neurobust.storage.files import replacing


class Comparison:
    """Reports side by side. Those that differ only in their seeds share a row."""

    def __init__(self, reports: Sequence[Report]) -> None:
        groups = grouped([report.record for report in reports])
        self.records = [record for runs in groups for record in runs]
        self.rows = tables.comparison(groups)
        # Rows that would look alike differ in some setting, so number them as their sections on the page are.
        names = [row["model"] for row in self.rows]
        for number, row in enumerate(self.rows, 1):
            if names.count(row["model"]) > 1:
                row["model"] = f"{row['model']} [{number}]"
        titles = [str(row["model"]) for row in self.rows]
        self.titles = [title for title, runs in zip(titles, groups, strict=True) for _ in runs]
        self.details = tables.details(groups, titles)
        curves = zip(titles, map(tables.mean_noise, groups), strict=True)
        self.noise = {title: curve for title, curve in curves if curve}

    @classmethod
    def find(cls, paths: Iterable[str | Path]) -> "Comparison":
        """Reads each given `report.json`, and every one under each given folder, once."""
        files: dict[Path, None] = {}
        for path in (Path(path).expanduser().resolve() for path in paths):
            found = [path] if path.is_file() else sorted(path.rglob("report.json"))
            if not found:
                raise InputError(f"There is no report.json in {path}. `neurobust validate` writes one.")
            files.update(dict.fromkeys(found))
        return cls([Report.load(file) for file in files])

    def __repr__(self) -> str:
        return tables.as_text(self.rows)

    def _repr_html_(self) -> str:
        return framed(self._page())

    def _page(self) -> str:
        return page.render(self.records, self.rows, self.titles, self.details, self.noise)

    def save(self, folder: str | Path) -> Path:
        """Writes `report.html`, and `table` and `details` as Markdown, CSV and LaTeX. Returns the path of the page."""
        folder = Path(folder).expanduser()
        tables.save(self.rows, folder / "table")
        tables.save(self.details, folder / "details")
        with replacing(folder / "report.html") as file:
            file.write(self._page().encode())
        return folder / "report.html"
