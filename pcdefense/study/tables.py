"""The tables of a study, as rows of text made from its record."""

from collections.abc import Mapping
from typing import Any

from neurobust.report.tables import Record, Row, percent

RIGHT, WRONG, ALL = "classified", "misclassified", "all"
CARLINI, CONFIDENT = "C&W", "confident C&W"
BLUR = "Gaussian blur"


def fraction(share: Mapping[str, int] | None) -> float | None:
    """None where there was nothing to count."""
    return share["count"] / share["of"] if share and share["of"] else None


def _percent(share: Mapping[str, int] | None) -> str:
    return "-" if (value := fraction(share)) is None else f"{value:.1%}"


def _named(row: Record) -> Row:
    return {"attack": row["attack"], "images": row["group"]}


def _phase_titles(record: Record) -> dict[str, str]:
    classifier = record["classifier"]
    return {"attacked": f"{classifier}(Z)", "own": f"{record['purifier']}(Z)", "purified": f"{classifier}(P)"}


def aimed(record: Record) -> list[Record]:
    """The rows of the paper's C&W attack, one for each group of images."""
    return [row for row in record["attacks"] if row["attack"] == CARLINI]


def defences(record: Record) -> list[Row]:
    """What each defence restores, between what it costs and what an adaptive attack leaves."""
    columns = {f"restored, {row['group']}": row for row in aimed(record)}
    columns[f"at confidence {record['settings']['confidence']:g}"] = record["attacks"][-1]
    return [
        {
            "defence": each["name"],
            "clean": f"{each['clean']['value']:.1%}",
            **{title: _percent(row["restored"][each["name"]]) for title, row in columns.items()},
            **{f"adaptive, {run['threat']}": percent(run["accuracy"]) for run in each["adaptive"]},
        }
        for each in record["defences"]
    ]


def phases(record: Record) -> list[Row]:
    """Table 4, with its row for the mean of FGSM, BIM and PGD."""
    titles, rows = _phase_titles(record), list[Row]()

    def add(attack: str, group: str, members: list[Record]) -> None:
        attempts = sum(row["attempts"] for row in members)
        errors = {
            titles[phase]: f"{sum(row['misclassified'][phase]['count'] for row in members) / attempts:.1%}"
            for phase in members[0]["misclassified"]
        }
        rows.append({"attack": attack, "images": group, "attempts": f"{attempts:,}", **errors})

    for first in aimed(record):
        members = [row for row in record["attacks"] if row["group"] == first["group"] and row["attack"] != CONFIDENT]
        for row in members:
            add(row["attack"], row["group"], [row])
        add("others, mean", first["group"], members[1:])
    add(CONFIDENT, ALL, record["attacks"][-1:])
    return rows


def _outcomes(record: Record, row: Record) -> Row:
    own = {} if row["own"] is None else {f"{record['purifier']} is right": _percent(row["own"])}
    return {
        "errors": _percent(row["fooled"]),
        "examples": f"{row['restored'][BLUR]['of']:,}",
        **own,
        "restored": _percent(row["restored"][record["purifier"]]),
        f"by {BLUR}": _percent(row["restored"][BLUR]),
    }


def restored(record: Record) -> list[Row]:
    """Figures 6 to 8."""
    return [
        {**_named(row), **_outcomes(record, row), "restored, of all errors": _percent(row["restored_of_all_errors"])}
        for row in record["attacks"]
    ]


def per_class(record: Record, row: Record) -> list[Row]:
    """Figures 9, 10 and 21 to 24."""
    return [{"class": each["name"], **_outcomes(record, each)} for each in row["per_class"]]


def categories(record: Record) -> list[Row]:
    """Table 1's categories in each phase, as in Figure 11."""
    titles = _phase_titles(record)

    def cell(counts: Mapping[str, int]) -> str:
        return " / ".join(f"{counts[name]:,}" for name in "ABCD")

    return [
        {**_named(row), **{titles[phase]: cell(counts) for phase, counts in row["categories"].items()}}
        for row in record["attacks"]
    ]


def paths(record: Record, row: Record) -> list[Row]:
    """Figures 14 to 17."""
    titles = _phase_titles(record)
    return [
        {
            **{titles[phase]: "right" if right else "wrong" for phase, right in path["right"].items()},
            "attempts": f"{path['count']:,}",
            "share": f"{path['count'] / row['attempts']:.1%}",
        }
        for path in row["paths"]
    ]


def cosines(record: Record) -> list[Row]:
    """Figure 20, as means over the first group's C&W examples."""
    means = record["attacks"][0]["cosines"]

    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:.3f}"

    return [
        {"defence": name, "cos(p - z, x - z)": cell(toward), "cos(p, x)": cell(means["likeness"][name])}
        for name, toward in means["toward"].items()
    ]


def costs(record: Record) -> list[Row]:
    """Table 3."""
    by_attack: dict[str, list[Any]] = {}
    for row in record["attacks"]:
        by_attack.setdefault(row["attack"], []).append(row)

    def each(rows: list[Any], name: str) -> float:
        return sum(row["cost"][name] for row in rows) / sum(row["attempts"] for row in rows)

    return [
        {
            "attack": attack,
            "milliseconds": f"{1000 * each(rows, 'seconds'):.3g}",
            **{f"{name} passes": f"{each(rows, name):.0f}" for name in ("forward", "backward")},
        }
        for attack, rows in by_attack.items()
    ]
