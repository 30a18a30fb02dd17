"""What is shown of one evaluation: a function for each section of its page, and the summary for a terminal."""

import textwrap
from collections.abc import Iterator

from markupsafe import Markup

from neurobust.report.charts import Chart
from neurobust.report.page import Section
from neurobust.report.record import Cost, Evaluation, TrainingCost, corruption_mean
from neurobust.report.tables import Row, as_text, one_line, without_empty_columns

_COSTS = (("images", "images seen", ",.0f"), ("seconds", "seconds", ",.1f"), ("cpu_seconds", "CPU seconds", ",.1f"))


def of(run: Evaluation) -> list[Section]:
    """The page, from the top. A part that has nothing to show gives None."""
    parts = (_verdict, _findings, _attacks, _rules, _curves, _corruptions, _classes, _gallery, _training, _settings)
    return [section for part in parts if (section := part(run))]


def stressed(sentence: str, *values: object) -> Markup:
    """A sentence of a verdict, formatted with these values. The one in place of `{%}` is a fraction that stands out."""
    return Markup(sentence.replace("{%}", "<strong>{:.1%}</strong>")).format(*values)


def _verdict(run: Evaluation) -> Section:
    facts = [
        f"{run.data.images:,} images of {run.data.name}, {run.data.split} split",
        f"{run.suite} suite" + (f" at effort {run.effort:g}" if run.effort != 1 else ""),
        f"seed {run.seed}",
        f"random model, scored on {run.draws} fresh draws" if run.model.random else "deterministic model",
        f"each output averages {run.model.averaged_draws} draws" if run.model.averaged_draws > 1 else "",
        run.model.weights_in_use and f"weights: {run.model.weights_in_use}",
    ]
    lines: list[str] = [stressed("Clean accuracy is {%}.", run.headline.clean.value)]
    if run.corruptions:
        lines.append(stressed("Under corruption it is {%} on average.", corruption_mean(run.corruptions)))
    if run.headline.robust:
        lines.insert(0, stressed("At {}, robust accuracy is at most {%}.", run.threat.text, run.headline.robust.value))
    if run.stopped:
        lines.append(f"This run is unfinished ({run.stopped}).")
    if run.findings:
        lines.append("Read the findings before trusting these figures.")
    elif run.attacks:
        lines.append("No check found gradient masking.")
    return Section(run.name, " · ".join(filter(None, facts)), lines, note=" ".join(run.notes), level=1)


def _findings(run: Evaluation) -> Section | None:
    return Section("Findings", warnings=run.warnings) if run.findings else None


def _attacks(run: Evaluation) -> Section | None:
    def row(name: str, accuracy: object, cost: Cost | None = None, access: str = "", images: str = "") -> Row:
        spent = (f"{cost.forward:,}", f"{cost.backward:,}", f"{cost.seconds:.1f}") if cost else ("", "", "")
        cells = {"attack": name, "access": access, "accuracy (95% interval)": accuracy, "images attacked": images}
        return cells | dict(zip(("forward", "backward", "seconds"), spent, strict=True))

    rows = [row("none", run.headline.clean)]
    note = "Each row is the worst case so far." if run.suite == "audit" else "Each row is that attack alone."
    note += " Forward and backward are passes of one image through the model; the last row includes scoring and checks."
    for attack in run.attacks:
        name = attack.name + ("" if attack.logged_accuracy is None else ", its images re-scored")
        rows.append(row(name, attack.accuracy, attack, attack.access, f"{attack.images:,}"))
        if attack.logged_accuracy is not None:
            rows.append(row(f"{attack.name}, as it logs itself", f"{attack.logged_accuracy:.1%}"))
    rows.append(row(Markup("<b>worst case</b>"), Markup("<b>{}</b>").format(run.headline.robust), run.cost))
    if run.model.random and run.logged_accuracy is not None:
        note += " An attack's own log counts one unlucky draw as a success."
    if any(attack.settings["class_path"].endswith(".Distilled") for attack in run.attacks):
        copies = "varied copies of the images under test, as no unlabelled pool was given"
        pool = f"a pool of {run.unlabelled:,} unlabelled images" if run.unlabelled else copies
        note += f" The surrogate was distilled on {pool}."
    return Section("Attacks", table=rows, note=note) if run.attacks else None


def _rules(run: Evaluation) -> Section | None:
    names = {"expected": "one draw (the headline)", "majority": "majority of {}", "worst_of_n": "worst of {}"}
    rows = [
        {"rule": names[rule].format(run.draws), "clean": each.clean, "robust": each.robust}
        for rule, each in run.accuracy.items()
    ]
    note = "Gradient agreement, the median cosine between two estimates of the gradient at one image, is "
    note += f"{run.probe['agreement']:z.2f}."
    return Section("Decision rules", table=without_empty_columns(rows), note=note) if run.model.random else None


def _curves(run: Evaluation) -> Section | None:
    labels = {
        "eps": f"{run.threat.norm.capitalize()} budget",
        "steps": "steps of the gradient attack alone",
        "noise": "standard deviation of Gaussian noise",
    }
    charts, rows = [], []
    for name, label in labels.items():
        if points := [(p.at, p.accuracy.value, p.accuracy.low, p.accuracy.high) for p in run.curves[name]]:
            charts.append(Chart("Accuracy", label, [("", points)]))
            rows += [{"curve": label, "at": f"{p.at:.3g}", "accuracy": p.accuracy} for p in run.curves[name]]
    return Section("Curves", charts=charts, folded="Their points, with 95% intervals", table=rows) if rows else None


def _corruptions(run: Evaluation) -> Section | None:
    cells = {(row.kind, row.severity): f"{row.accuracy.value:.1%}" for row in run.corruptions}
    rows = [
        {"kind": kind}
        | {f"severity {level}": cells.get((kind, level)) for level in sorted({level for _, level in cells})}
        | {"mean": f"{corruption_mean(run.corruptions, kind):.1%}"}
        for kind in sorted({kind for kind, _ in cells})
    ]
    return Section("Corruptions", table=rows) if rows else None


def _classes(run: Evaluation) -> Section:
    bar = Markup('{0:.1%} <meter value="{0:.3f}"></meter>').format
    rows = [
        {"class": each.name, "images": f"{each.images:,}", "clean": bar(each.clean)}
        | ({} if each.robust is None else {"robust": bar(each.robust)})
        for each in run.per_class
    ]
    return Section("Classes", table=rows)


def _gallery(run: Evaluation) -> Section | None:
    caption = "Image {0.index}, class {0.label}: seen as {0.clean_class}, then as {0.attacked_class}".format
    pictures = [(caption(each), [each.clean, each.attacked, each.difference]) for each in run.gallery]
    return Section("Clean, attacked, and their difference at full contrast", pictures=pictures) if pictures else None


def _training(run: Evaluation) -> Section | None:
    def stages(cost: TrainingCost, stage: str, owner: str) -> Iterator[Row]:
        figures = ((title, getattr(cost, key), form) for key, title, form in _COSTS)
        yield {"training of": stage} | {title: "unknown" if x is None else f"{x:{form}}" for title, x, form in figures}
        for name, source in cost.sources.items():
            yield from stages(source or TrainingCost(), f"{owner} {name}", f"{owner} {name}'s")

    cost = run.model.training_cost
    return Section("Cost of training", table=list(stages(cost, "this model", "its"))) if cost else None


def _settings(run: Evaluation) -> Section:
    shown = run.model_dump(include={"model", "probe", "neurobust_version"})
    shown["attacks"] = [attack.settings for attack in run.attacks]
    return Section("Settings", folded="Model, probe and attacks", settings=shown)


def summary(run: Evaluation) -> str:
    """For a terminal."""
    lines: list[tuple[str, object]] = [("clean", run.headline.clean)]
    for row in run.attacks:
        logged = "" if row.logged_accuracy is None else f" re-scored; its own log says {row.logged_accuracy:.1%}"
        lines.append((row.name, f"{row.accuracy}{logged}"))
    if run.headline.robust:
        lines.append(("robust: the worst case", run.headline.robust))
    lines += [(f"noise of {point.at:g}", point.accuracy) for point in run.curves["noise"]]
    if run.corruptions:
        lines.append(("mean over corruptions", f"{corruption_mean(run.corruptions):.1%}"))
    if run.model.weights_in_use:
        lines.append(("weights", run.model.weights_in_use))
    left, right = f"{run.name}, {run.threat.text}", f"{run.data.images} images, {run.data.split}"
    remarks = [f"UNFINISHED: {run.stopped}."] * bool(run.stopped)
    remarks += [*(f"WARNING: {finding}" for finding in run.findings), *(f"Note: {note}" for note in run.notes)]
    paragraphs = [textwrap.fill(one_line(remark), 100, break_on_hyphens=False) for remark in remarks]
    return "\n\n".join([as_text([{left: name, right: figure} for name, figure in lines]), *paragraphs])
