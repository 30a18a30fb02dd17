"""The page of one evaluation: a function for each of its sections."""

from collections.abc import Iterator

from markupsafe import Markup

from neurobust.report import curves, provenance, terms, verdict
from neurobust.report.page import Section
from neurobust.report.record import Budget, Cost, Evaluation, Example, TrainingCost, corruption_mean
from neurobust.report.tables import Row, without_empty_columns

_COSTS = (("images", "images seen", ",.0f"), ("seconds", "seconds", ",.1f"), ("cpu_seconds", "CPU seconds", ",.1f"))
_MOST_CLASSES, _WORST_CLASSES = 20, 10


def of(run: Evaluation) -> list[Section]:
    """The page, from the top. A part that has nothing to show gives None."""
    results = (verdict.section, _findings, _attacks, _rules, curves.of, _corruptions, _classes, _gallery, _training)
    parts = (*results, provenance.images, provenance.repetition, provenance.settings)
    return [section for part in parts if (section := part(run))]


def _findings(run: Evaluation) -> Section | None:
    return Section("Findings", warnings=run.warnings) if run.findings else None


def _attacks(run: Evaluation) -> Section | None:
    def row(name: str, accuracy: object, cost: Cost | None = None, *facts: object) -> Row:
        spent = (f"{cost.forward:,}", f"{cost.backward:,}", f"{cost.seconds:.1f}") if cost else ("", "", "")
        cells = {"attack": name, "accuracy (95% interval)": accuracy}
        cells |= zip(("points taken", "access", "images attacked"), facts or ("", "", ""), strict=True)
        return cells | dict(zip(("forward", "backward", "seconds"), spent, strict=True))

    rows, most = [row("none", run.headline.clean)], verdict.most_damaging(run)
    note = "Each row is the worst case so far." if run.staged else "Each row is that attack alone."
    note += f" Points taken are the fall in accuracy from {'the row above' if run.staged else 'the first row'}."
    note += " Forward and backward are passes of one image through the model; the last row includes scoring and checks."
    for number, (attack, taken) in enumerate(zip(run.attacks, verdict.damage(run), strict=True)):
        name = attack.name + ("" if attack.logged_accuracy is None else ", its images re-scored")
        name = Markup("{} <mark>most damage</mark>").format(name) if number == most else name
        rows.append(row(name, attack.accuracy, attack, f"{100 * taken:.1f}", attack.access, attack.images))
        if attack.logged_accuracy is not None:
            rows.append(row(f"{attack.name}, as it logs itself", f"{attack.logged_accuracy:.1%}"))
    rows.append(row(Markup("<b>worst case</b>"), run.headline.robust, run.cost))
    if run.model.random and run.logged_accuracy is not None:
        note += " An attack's own log counts one unlucky draw as a success."
    if any(attack.settings["class_path"].endswith(".Distilled") for attack in run.attacks):
        copies = "varied copies of the images under test, as no unlabelled pool was given"
        pool = f"a pool of {run.unlabelled:,} unlabelled images" if run.unlabelled else copies
        note += f" The surrogate was distilled on {pool}."
    kinds = (each.settings["class_path"].rpartition(".")[2] for each in run.attacks)
    words = " ".join([*kinds, *(f"{each.name} {each.access}" for each in run.attacks)])
    return Section("Attacks", table=rows, note=note, terms=terms.of_attacks(words)) if run.attacks else None


def _rules(run: Evaluation) -> Section | None:
    names = {"expected": "one draw (the headline)", "majority": "majority of {}", "worst_of_n": "worst of {}"}
    rows = [
        {"rule": names[rule].format(run.draws), "robust": each.robust, "clean": each.clean}
        for rule, each in run.accuracy.items()
    ]
    note = "Gradient agreement, the median cosine between two estimates of the gradient at one image, is "
    note += f"{run.probe['agreement']:z.2f}. Near 0, the gradient is noise."
    table = without_empty_columns(rows)
    return Section("Decision rules", table=table, note=note, terms=terms.RULES) if run.model.random else None


def _corruptions(run: Evaluation) -> Section | None:
    cells = {(row.kind, row.severity): f"{row.accuracy.value:.1%}" for row in run.corruptions}
    rows = [
        {"kind": kind, "mean": f"{corruption_mean(run.corruptions, kind):.1%}"}
        | {f"severity {level}": cells.get((kind, level)) for level in sorted({level for _, level in cells})}
        for kind in sorted({kind for kind, _ in cells})
    ]
    return Section("Corruptions", table=rows) if rows else None


def _classes(run: Evaluation) -> Section:
    bar = Markup('<span class="share">{0:.1%}<span class="bar"><i style="width: {0:.1%}"></i></span></span>').format
    shown, lead = run.per_class, ""
    if len(shown) > _MOST_CLASSES:
        shown = sorted(shown, key=lambda each: (each.robust or 0, each.clean, -each.images))[:_WORST_CLASSES]
        lead = f"The {len(shown)} worst of the {len(run.per_class):,} classes among the images. "
        if (wiped := sum(each.robust == 0 for each in run.per_class)) > len(shown):
            lead += f"In {wiped:,} classes no image stays right. "
        lead += "report.json holds them all."
    rows = [
        {"class": each.name}
        | ({} if each.robust is None else {"robust": bar(each.robust)})
        | {"clean": bar(each.clean), "images": each.images}
        for each in shown
    ]
    return Section("Classes", lead, table=rows)


def _caption(each: Example, threat: Budget) -> str:
    source = f" ({each.source})" if each.source else ""
    seen = f"Image {each.index}{source}, class {each.label}: seen as {each.clean_class}, then as {each.attacked_class}."
    if each.size is None:
        return seen
    size = f"{threat.text.partition(' ')[0]} {threat.size_text(each.size)}"
    if not each.scale:
        return f"{seen}\nNo change."
    return f"{seen}\nChange: {size}, shown at {each.scale:,.{int(each.scale < 10)}f}x."


def _gallery(run: Evaluation) -> Section | None:
    pictures = [(_caption(each, run.threat), [each.clean, each.attacked, each.difference]) for each in run.gallery]
    lead = "Each shows the clean image, the attacked one, and their magnified difference, in which grey is no change."
    return Section("Examples", lead, pictures=pictures) if pictures else None


def _training(run: Evaluation) -> Section | None:
    def stages(cost: TrainingCost, stage: str, owner: str) -> Iterator[Row]:
        figures = ((title, getattr(cost, key), form) for key, title, form in _COSTS)
        yield {"training of": stage} | {title: "unknown" if x is None else f"{x:{form}}" for title, x, form in figures}
        for name, source in cost.sources.items():
            yield from stages(source or TrainingCost(), f"{owner} {name}", f"{owner} {name}'s")

    cost = run.model.training_cost
    return Section("Cost of training", table=list(stages(cost, "this model", "its"))) if cost else None
