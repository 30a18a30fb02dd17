"""The result of one study, and the sections of its page."""

import math
from collections.abc import Iterator

from neurobust.report.charts import Chart
from neurobust.report.page import RecordPage, Section
from neurobust.report.tables import Row, as_text
from neurobust.report.verdict import stressed
from pcdefense.study.record import BLUR, CARLINI, CONFIDENT, Counts, Curves, Outcomes, Share, StudyRecord

_NOISY = """This model's gradient is mostly noise, so the adaptive figures here may be far too high. Run the audit,
which distils a surrogate, and trust the lower figure."""
_DEFENCES = """An example is an attempt that turns a right answer of the classifier into an error, and it is restored if
the answer is right again behind the defence. The paper's C&W examples sit on the decision boundary, where almost any
change restores them; confident ones lie beyond it. {groups}The adaptive figures are accuracies on {images:,} images,
with 95% intervals, after the white-box stages of the audit at effort {effort}. They are upper bounds, which the whole
audit may lower."""
_STORIES = """The first that were restored, and the first that was not. Under each image are the classifier's answer and
its probability. The cut-off is the first moment after the release at which the answer is right. A purifier with no
dynamics is followed along the straight line to its output."""


class StudyReport(RecordPage[StudyRecord]):
    """A study's figures. `save` writes `study.json` and `study.html`."""

    kind, schema = "study", StudyRecord

    def __repr__(self) -> str:
        return as_text(next(_defences(self.typed)).table)

    def sections(self) -> Iterator[Section]:
        for part in (_verdict, _defences, _phases, _attacks, _classes, _directions, _costs, _stories):
            yield from part(self.typed)
        shown = self.typed.model_dump(include={"settings", "model", "neurobust_version"})
        yield Section("Settings", folded="Study and model", settings=shown)


def _aimed(study: StudyRecord) -> list[Counts]:
    """The paper's C&W attack, on each group of images."""
    return [row for row in study.attacks if row.attack == CARLINI]


def _title(study: StudyRecord, phase: str) -> str:
    return f"{study.purifier if phase == 'own' else study.classifier}({'P' if phase == 'purified' else 'Z'})"


def _outcomes(study: StudyRecord, row: Outcomes) -> Row:
    own = {f"{study.purifier} is right": row.own} if row.own else {}
    restored = {"restored": row.restored[study.purifier], f"by {BLUR}": row.restored[BLUR]}
    return {"errors": row.fooled, "examples": f"{row.restored[BLUR].of:,}", **own, **restored}


def _verdict(study: StudyRecord) -> Iterator[Section]:
    (bare, ours, *_), first = study.defences, study.attacks[0]
    facts = [
        f"{study.data.images:,} images of {study.data.name}, {study.data.split} split · seed {study.settings['seed']}",
        study.model.weights_in_use and f"classifier's weights: {study.model.weights_in_use}",
        f"{study.purifier} itself classifies {own.value:.1%} of them" if (own := study.own_accuracy) else "",
    ]
    restores = "It restores {%} of the C&amp;W examples that were made without it in view, from {} images."
    restored, lucky = first.restored[study.purifier], first.restored[bare.name]
    left = stressed(" and ").join(stressed("{%} at {}", run.accuracy.value, run.threat) for run in ours.adaptive)
    lines = [
        stressed(restores, restored.count / restored.of, first.group)
        if restored.of
        else "C&W turned no right answer into an error, so there was nothing to restore.",
        f"Asking the classifier again, with no defence, restores {lucky}." if lucky.count else "",
        stressed("Clean accuracy goes from {:.1%} to {%}.", bare.clean.value, ours.clean.value),
        stressed("An attacker who knows of it leaves at most {}.", left),
    ]
    warnings = [_NOISY] if any(run.noisy_gradient for run in ours.adaptive) else []
    title = f"{study.purifier} before {study.classifier}"
    yield Section(title, " · ".join(filter(None, facts)), lines, warnings, level=1)


def _defences(study: StudyRecord) -> Iterator[Section]:
    """What each defence restores, between what it costs and what an adaptive attack leaves."""
    columns = {f"restored, {row.group}": row for row in _aimed(study)}
    columns[f"at confidence {study.settings['confidence']:g}"] = study.attacks[-1]
    rows = [
        {"defence": each.name, "clean": f"{each.clean.value:.1%}"}
        | {title: row.restored[each.name] for title, row in columns.items()}
        | {f"adaptive, {run.threat}": run.accuracy for run in each.adaptive}
        for each in study.defences
    ]
    groups = f'"Classified" and "misclassified" are the clean images that {study.purifier} gets right and wrong. '
    groups = groups if study.own_accuracy else ""
    note = _DEFENCES.format(groups=groups, images=study.adaptive_images, effort=study.settings["effort"])
    yield Section("Defences", table=rows, note=note)


def _phases(study: StudyRecord) -> Iterator[Section]:
    def row(attack: str, *members: Counts) -> Row:
        attempts, phases = sum(each.attempts for each in members), members[0].misclassified
        errors = {_title(study, phase): sum(each.misclassified[phase].count for each in members) for phase in phases}
        named = {"attack": attack, "images": members[0].group, "attempts": f"{attempts:,}"}
        return named | {title: f"{count / attempts:.1%}" for title, count in errors.items()}

    rows = []
    for first in _aimed(study):
        members = [each for each in study.attacks if each.group == first.group and each.attack != CONFIDENT]
        rows += [*(row(each.attack, each) for each in members), row("others, mean", *members[1:])]
    note = f"Z are all attempts, and P the same after purification. FGSM, BIM and PGD keep within {study.threat}."
    yield Section("Errors in each phase (Table 4)", table=[*rows, row(CONFIDENT, study.attacks[-1])], note=note)


def _attacks(study: StudyRecord) -> Iterator[Section]:
    restored, categories = [], []
    for row in study.attacks:
        named = {"attack": row.attack, "images": row.group}
        restored.append({**named, **_outcomes(study, row), "restored, of all errors": row.restored_of_all_errors})
        cell = "{A:,} / {B:,} / {C:,} / {D:,}".format_map
        categories.append(named | {_title(study, phase): cell(counts) for phase, counts in row.categories.items()})
    note = "The last column also counts the errors on images that the classifier got wrong before any attack."
    yield Section("Examples restored (Figures 6 to 8)", table=restored, note=note)
    note = "A: the class aimed at. B: right despite an aim. C: any other error. D: right, and there was no aim."
    yield Section("Categories A / B / C / D (Table 1, Figure 11)", table=categories, note=note)


def _classes(study: StudyRecord) -> Iterator[Section]:
    for row in _aimed(study):
        rows, bars = [{"class": each.name, **_outcomes(study, each)} for each in row.per_class], dict[str, list]()
        for cells in rows:
            for title, cell in cells.items():
                if isinstance(cell, Share):
                    bars.setdefault(title, []).append((cells["class"], cell.count / cell.of if cell.of else math.nan))
        title = f"C&W on {row.group} images (Figures 9, 10, 14 to 17, 21 to 24)"
        yield Section(title, charts=[Chart("By class", "", list(bars.items()), bars=True)], table=rows)
        paths = [
            {_title(study, phase): "right" if right else "wrong" for phase, right in path.right.items()}
            | {"attempts": f"{path.count:,}", "share": f"{path.count / row.attempts:.1%}"}
            for path in row.paths
        ]
        yield Section("From phase to phase", table=paths, level=3)


def _directions(study: StudyRecord) -> Iterator[Section]:
    first = study.attacks[0]
    columns = {"cos(p - z, x - z)": first.cosines["toward"], "cos(p, x)": first.cosines["likeness"]}
    rows = [
        {"defence": name} | {key: "-" if each[name] is None else f"{each[name]:.3f}" for key, each in columns.items()}
        for name in first.restored
    ]
    note = "x is the clean image, z its C&W example, and p what the defence makes of z. Means over the examples from"
    yield Section("Directions (Figure 20)", table=rows, note=f"{note} {first.group} images.")


def _costs(study: StudyRecord) -> Iterator[Section]:
    def mean(attack: str, name: str) -> float:
        members = [row for row in study.attacks if row.attack == attack]
        return sum(getattr(row.cost, name) for row in members) / sum(row.attempts for row in members)

    rows = [
        {"attack": attack, "milliseconds": f"{1000 * mean(attack, 'seconds'):.3g}"}
        | {f"{name} passes": f"{mean(attack, name):.0f}" for name in ("forward", "backward")}
        for attack in dict.fromkeys(row.attack for row in study.attacks)
    ]
    yield Section("Cost of one attempt (Table 3)", table=rows)


def _stories(study: StudyRecord) -> Iterator[Section]:
    def lines(curves: Curves, **names: str) -> list[tuple[str, list[tuple[float, float]]]]:
        return [(name, list(zip(curves["at"], curves[key], strict=True))) for key, name in names.items()]

    if study.examples:
        yield Section("Single examples (Figures 3, 12, 18 and 19)", _STORIES)
    for each in study.examples:
        classes, time = {"label": each.label, "mistaken": each.mistaken}, "time since the release"
        charts = [
            Chart("Probability under attack", "straight from clean to attacked", lines(each.attack, **classes)),
            Chart("Probability in purification", time, lines(each.release, **classes)),
        ]
        if each.energy:
            label = "clamped before time 0, then released" if each.energy["at"][0] < 0 else time
            charts.append(Chart("Energy", label, lines(each.energy, clean="clean", attacked="attacked"), limits=None))
        title = (
            f"Image {each.index}: {each.label}, taken for {each.mistaken}, {'' if each.restored else 'not '}restored"
        )
        ours, others = (
            [(f"{panel.title}\n{panel.answer}, {panel.p:.1%}", [panel.image]) for panel in panels]
            for panels in (each.panels, each.baselines)
        )
        yield from [Section(title, pictures=ours, level=3), Section("", pictures=others), Section("", charts=charts)]
