"""The tables of speed on a CPU and of all that benchmarks/gpu.py measures."""

import json
from pathlib import Path
from typing import Any

from audit_tables import honest
from cells import HERE, percent, read, with_interval
from opl_tables import logged

from neurobust import Report
from neurobust.report.tables import Row, as_markdown

GPU = HERE / "gpu"


def cpu_speed() -> list[Row]:
    return [row for row in read("speed/cpu") if row["batch"] > 2]


def cpu_speed_of_one() -> list[Row]:
    """The smallest batches, at which fixed costs decide."""
    return [row for row in read("speed/cpu") if row["batch"] <= 2]


def _on_gpu(folder: Path, part: str) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if (path := folder / f"{part}.json").exists() else {}


def gpu_machine(folder: Path = GPU) -> list[Row]:
    return [_on_gpu(folder, "machine") | {"CUDA tests": ", ".join(_on_gpu(folder, "tests").values()) or "not run"}]


def gpu_waits(folder: Path = GPU) -> list[Row]:
    counts = _on_gpu(folder, "waits").get("per step", {})
    return [{"step": kind, "waits": f"{count:.2f}"} for kind, count in counts.items()]


def gpu_speed(folder: Path = GPU) -> list[Row]:
    return [row for rows in _on_gpu(folder, "speed").values() for row in rows]


def gpu_epoch(folder: Path = GPU) -> list[Row]:
    return [{"channels": width, "seconds an epoch": f"{each:.1f}"} for width, each in _on_gpu(folder, "epoch").items()]


def gpu_audit(folder: Path = GPU) -> list[Row]:
    return honest(rows) if (rows := _on_gpu(folder, "audit")) else []


def gpu_recipe(folder: Path = GPU) -> list[Row]:
    rows = []
    for path in sorted(folder.glob("recipe/*/audit")):
        audited, rand = (Report.load(each).typed for each in (path, path.with_name("autoattack-rand")))
        stages = [*audited.model.training_cost.sources.values(), audited.model.training_cost]
        rows.append(
            {
                "model": path.parent.name,
                "training minutes": " + ".join(f"{stage.seconds / 60:.1f}" for stage in stages),
                "images": audited.data.images,
                "clean": percent(audited.headline.clean),
                "the paper's protocol": with_interval(logged(rand)),
                "audit": with_interval(audited.headline.robust),
            }
        )
    return rows


GPU_TABLES = (gpu_machine, gpu_waits, gpu_speed, gpu_epoch, gpu_audit, gpu_recipe)


def gpu_page(folder: Path) -> str:
    """All the tables that the records in this folder fill so far."""
    return "\n".join(as_markdown(rows) for table in GPU_TABLES if (rows := table(folder)))


TABLES = {table.__name__: table for table in (cpu_speed, cpu_speed_of_one, *GPU_TABLES)}
