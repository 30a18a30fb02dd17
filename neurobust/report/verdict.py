"""The top of a report, on its page and in a terminal: the figures, and whatever qualifies them."""

import math
from collections.abc import Iterator

from markupsafe import Markup

from neurobust.report import terms
from neurobust.report.page import Section
from neurobust.report.record import Estimate, Evaluation, corruption_mean
from neurobust.report.tables import as_text, images_counted, paragraph

_STOPPED = {"interrupted": "it was interrupted", "time limit": "it reached its time limit"}


def stressed(sentence: str, *values: object) -> Markup:
    """A sentence of a verdict, formatted with these values. The one in place of `{%}` is a fraction that stands out."""
    return Markup(sentence.replace("{%}", "<strong>{:.1%}</strong>")).format(*values)


def _figure(estimate: Estimate) -> Markup:
    interval = f"(95% interval {100 * estimate.low:.1f} to {100 * estimate.high:.1f})"
    return stressed('{%} <span class="interval">{}</span>', estimate.value, interval)


def damage(run: Evaluation) -> list[float]:
    """The accuracy that each attack took: from the stages before it, or if each ran alone from clean."""
    left = [run.headline.clean.value, *(attack.accuracy.value for attack in run.attacks)]
    return [max((min(left[: k + 1]) if run.staged else left[0]) - after, 0) for k, after in enumerate(left[1:])]


def most_damaging(run: Evaluation) -> int | None:
    """Its place among the attacks, if any did damage."""
    taken = damage(run)
    return taken.index(max(taken)) if any(taken) else None


def _median(run: Evaluation) -> str:
    size = run.median_least_change or 0
    return run.threat.size_text(size) if math.isfinite(size) else "unknown, as none was found for half of the images"


def _unfinished(run: Evaluation) -> list[str]:
    if not run.stopped:
        return []
    done = "The figures count only the attacks that finished" if run.attacks else "No attack had finished"
    return [f"This run is unfinished: {_STOPPED[run.stopped]}. {done}, so a whole run may give far lower figures."]


def _effort(run: Evaluation) -> Iterator[str]:
    if run.scaled_effort < 1:
        yield f"The effort was low, at {run.effort:g} of the usual steps, so a full audit may give a lower figure."
    elif run.suite in ("quick", "pgd"):
        yield f"The {run.suite} suite is a low effort, so a full audit may give a lower figure."


def _checks(run: Evaluation) -> Iterator[str]:
    if run.findings:
        yield "Read the findings before trusting these figures."
    if not run.checked:
        reason = "the budget is 0" if run.attacks else "they need the results of an attack"
        yield f"The checks for gradient masking did not run, since {reason}."
    elif run.stopped:
        yield "The checks for gradient masking did not all run."
    elif not run.findings:
        yield "No check found gradient masking."


def _culprit(run: Evaluation) -> Iterator[str]:
    if len(run.attacks) > 1 and (most := most_damaging(run)) is not None:
        taken = damage(run)
        sentence = f'The attack "{run.attacks[most].name}" did the most damage, {100 * taken[most]:.1f} points'
        later = max(range(most + 1, len(taken)), key=taken.__getitem__, default=None) if run.staged else None
        if later is not None and taken[later] >= 0.01:
            sentence += f', and "{run.attacks[later].name}" took a further {100 * taken[later]:.1f}'
        yield f"{sentence}."


def section(run: Evaluation) -> Section:
    facts = [
        f"{images_counted(run.data.images)} ({run.data.name}, {run.data.split})",
        f"{run.suite} suite" + (f" at effort {run.effort:g}" if run.scaled_effort != 1 else ""),
        f"seed {run.seed}",
        f"random model, scored on {run.draws} fresh draws" if run.model.random else "deterministic model",
        f"each output averages {run.model.averaged_draws} draws" if run.model.averaged_draws > 1 else "",
        run.model.weights_in_use and f"weights: {run.model.weights_in_use}",
    ]
    lines: list[str] = []
    if run.target_success:
        lines.append(stressed("At {}, target success is at least {}.", run.threat, _figure(run.target_success)))
        if run.headline.robust:
            lines.append(f"Accuracy on those images is {run.headline.robust}, but no attack tried to lower it.")
    elif run.headline.robust:
        lines.append(stressed("At {}, robust accuracy is at most {}.", run.threat, _figure(run.headline.robust)))
    if run.least_change:
        lines.append(stressed("The median least change is <b>{}</b>.", _median(run)))
    lines.append(stressed("Clean accuracy is {}.", _figure(run.headline.clean)))
    if run.corruptions:
        lines.append(stressed("Under corruption it is {%} on average.", corruption_mean(run.corruptions)))
    lines += [stressed("<b>{}</b>", line) for line in _unfinished(run)]
    lines += [*_effort(run), *_culprit(run), *_checks(run)]
    lead, note = " · ".join(filter(None, facts)), " ".join(run.notes)
    return Section(run.name, lead, lines, terms=terms.of_verdict(run), note=note, level=1)


def summary(run: Evaluation) -> str:
    """For a terminal."""
    lines: list[tuple[str, object]] = [("clean", run.headline.clean)]
    most = most_damaging(run) if len(run.attacks) > 1 else None
    for number, row in enumerate(run.attacks):
        logged = "" if row.logged_accuracy is None else f" re-scored; its own log says {row.logged_accuracy:.1%}"
        lines.append((row.name, f"{row.accuracy}{logged}{', the most damage' * (number == most)}"))
    if run.headline.robust:
        lines.append(
            ("accuracy on the attacked images" if run.target_success else "robust: the worst case", run.headline.robust)
        )
    if run.target_success:
        lines.append(("target success", run.target_success))
    if run.least_change:
        lines.append(("median least change", _median(run)))
    lines += [(f"noise of {point.at:g}", point.accuracy) for point in run.curves["noise"]]
    if run.corruptions:
        lines.append(("mean over corruptions", f"{corruption_mean(run.corruptions):.1%}"))
    if run.model.weights_in_use:
        lines.append(("weights", run.model.weights_in_use))
    left, right = f"{run.name}, {run.threat}", f"{images_counted(run.data.images)}, {run.data.split}"
    remarks = [*_unfinished(run), *_effort(run), *(f"WARNING: {finding}" for finding in run.findings)]
    remarks += [f"Note: {note}" for note in run.notes]
    return "\n\n".join([as_text([{left: name, right: figure} for name, figure in lines]), *map(paragraph, remarks)])
