"""The tables on the evaluator, from the records of benchmarks/evaluator.py and benchmarks/workflow.py."""

from typing import Any

from cells import percent, read, with_interval

from neurobust.report.record import Estimate
from neurobust.report.tables import Row


def honest(rows: dict[str, Any] | None = None) -> list[Row]:
    return [
        {
            "model": name.removesuffix(", L2"),
            "budget": row["threat"],
            "clean": percent(row["clean"]),
            "AutoAttack": percent(row["autoattack"]),
            "audit": percent(row["audit"]["value"]),
            "AutoAttack, s": f"{row['autoattack_seconds']:.0f}",
            "audit, s": f"{row['seconds']:.1f}",
            "times faster": f"{row['autoattack_seconds'] / row['seconds']:.0f}",
            "findings": len(row["findings"]),
        }
        for name, row in (rows or read("audit/honest")).items()
    ]


def hard() -> list[Row]:
    rows: dict[str, Row] = {}
    for name, row in read("audit/hard").items():
        model, effort = name.split(", ")
        broken = round(row["images"] * (1 - row["audit"]["value"]))
        rows.setdefault(model, {"model": model, "hard images": row["images"]})[f"broken at {effort}"] = broken
    return list(rows.values())


def defences(part: str = "defences") -> list[Row]:
    return [
        {
            "defence": name,
            "budget": row["threat"],
            "clean": percent(row["clean"]),
            "plain PGD": percent(row["pgd"]),
            "tailored attack": percent(row["by_hand"]),
            "audit": percent(row["audit"]["value"]),
            "findings": ", ".join(row["findings"]) or "none",
        }
        for name, row in read(f"audit/{part}").items()
    ]


def held_out() -> list[Row]:
    """With the audit's very first figure on each, which no later code can make again."""
    first = read("audit/first_runs")
    rows = [*defences("held_out"), *defences("unseen")]
    for row in rows:
        row.update(
            {
                "first run": percent(first[str(row["defence"])]),
                "audit": row.pop("audit"),
                "findings": row.pop("findings"),
            }
        )
    return rows


def l1() -> list[Row]:
    return honest(read("audit/l1"))


def minimal() -> list[Row]:
    return [
        {
            "model and norm": name,
            "attack": attack,
            "median": "most not fooled" if row["median"] is None else f"{row['median']:.4g}",
            "passes for each image": f"{row['passes']:.0f}",
        }
        for name, attacks in read("audit/minimal").items()
        for attack, row in attacks.items()
    ]


def stock() -> list[Row]:
    return [
        {
            "model": name,
            "same class as its library": f"{row['same_predictions']} of {row['images']}",
            "clean": percent(row["clean"]),
            "audit": percent(row["audit"]),
            "findings": len(row["findings"]),
            "seconds": f"{row['seconds']:.0f}",
            "peak MiB": f"{row['peak_mib']:,}",
        }
        for name, row in read("workflow/stock").items()
    ]


def memory() -> list[Row]:
    return [
        {"images": f"{row['images']:,}", "peak MiB": f"{row['peak_mib']:,}"} for row in read("workflow/memory").values()
    ]


def timing() -> list[Row]:
    limited = read("workflow/limit")
    return [
        {
            "model": name,
            "estimate given after, s": f"{row['estimated_after']:.0f}",
            "estimate, s": row["estimate"],
            "taken, s": f"{row['seconds']:.0f}",
            "limit, s": f"{limited[name]['limit']:.0f}",
            "taken under it, s": f"{limited[name]['seconds']:.1f}",
            "images in that time": f"{limited[name]['images']:,}",
            "their bound": percent(limited[name]["robust"]),
        }
        for name, row in read("workflow/estimate").items()
    ]


def published(part: str = "published") -> list[Row]:
    return [
        {
            "model": name,
            "budget": row["threat"],
            "images": row["images"],
            "clean": percent(row["clean"]),
            "audit": with_interval(Estimate(**row["audit"])),
            "passes for each image": f"{row['passes'] / row['images']:,.0f}",
            "findings": ", ".join(row["findings"]) or "none",
        }
        for name, row in read(f"audit/{part}").items()
    ]


def akorn() -> list[Row]:
    timed = zip(published("akorn"), read("audit/akorn").values(), strict=True)
    return [row | {"seconds": f"{record['seconds']:.0f}"} for row, record in timed]


_ALL = (honest, hard, defences, held_out, published, akorn, l1, minimal, stock, memory, timing)
TABLES = {table.__name__: table for table in _ALL}
