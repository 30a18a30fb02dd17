"""The sections that let a reader repeat a run: its images, its command and its settings."""

import shlex
from collections.abc import Sequence
from itertools import groupby

from neurobust.report.page import Section
from neurobust.report.paths import without_absolute_paths
from neurobust.report.record import Evaluation
from neurobust.report.tables import one_line

_UNKNOWN = "not recorded by the release that wrote this report"
_MOST_RANGES = 12


def ranges(indices: Sequence[int]) -> list[str]:
    """Such as `0 to 255`, in the order given."""
    runs = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def images(run: Evaluation) -> Section:
    facts = {"data": f"{run.data.name}, {run.data.split}", "images": f"{run.data.images:,}"}
    if run.per_image is None:
        return Section("Images", facts=facts | {"indices": _UNKNOWN})
    spans, listing = ranges(run.per_image.index), ""
    if any(run.per_image.source):
        listing = "\n".join(map("{} {}".format, run.per_image.index, map(one_line, run.per_image.source)))
    elif len(spans) > _MOST_RANGES:
        listing = ", ".join(spans)
    facts["indices, from 0"] = ", ".join(spans) if len(spans) <= _MOST_RANGES else "listed below"
    facts["digest"] = f"{run.images_digest} (the same for the same pixels and labels in the same order)"
    folded = "Every index" + " and file name" * any(run.per_image.source) if listing else ""
    return Section("Images", facts=facts, folded=folded, listing=listing, note="images.csv holds each one's result.")


def _call(run: Evaluation) -> str:
    """The call in Python that has this run's settings."""
    budget = run.threat.text.partition(" ")[2]
    given: dict[str, object] = {
        "attacks": repr(run.suite) if run.suite != "custom" else "attacks" if run.attacks else "{}",
        "norm": repr(run.threat.norm),
        "eps": budget if run.threat.in_levels else run.threat.eps,
        "seed": run.seed,
        "unlabelled": "pool" if run.unlabelled else None,
        "effort": run.effort if run.effort != 1 else None,
        "draws": run.draws if run.model.random else None,
        "targets": "targets" if run.threat.targeted else None,
        "quantize": run.threat.quantize or None,
    }
    for name, curve in run.curves.items():
        given[f"{name}_sweep"] = [int(point.at) if name == "steps" else point.at for point in curve] or None
    arguments = "".join(f", {name}={value}" for name, value in given.items() if value is not None)
    return f"neurobust.evaluate(model, images, labels{arguments})"


def repetition(run: Evaluation) -> Section:
    known, note = run.environment, ""
    facts = {"checkpoint": without_absolute_paths(run.model.checkpoint), "digest of the model": run.model.weights}
    versions = {"neurobust": run.neurobust_version} | (known.versions if known else {})
    if known:
        processes = f", in {known.processes} processes" if known.processes > 1 else ""
        facts |= {"device": known.device + processes, "dtype": known.dtype, "batch size": known.batch_size}
    else:
        facts["command, device and dtype"] = _UNKNOWN
    facts["versions"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    if known and known.command:
        note = "Paths start from the working folder. Of any other path, only the last part is given."
    command = shlex.join(known.command) if known and known.command else _call(run)
    return Section("To repeat this run", command=one_line(command), facts=facts, note=note)


def settings(run: Evaluation) -> Section:
    shown = run.model_dump(include={"model", "probe"}) | {"attacks": [attack.settings for attack in run.attacks]}
    return Section("Settings", folded="Model, probe and attacks", settings=shown)
