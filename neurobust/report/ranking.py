"""Ranks the models at each budget by their lowest figures, and says what follows from that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from neurobust.report.grouping import Contestant, Experiment
from neurobust.report.paired import Paired, paired_test
from neurobust.report.record import Budget
from neurobust.report.tables import Rounded, Row, spread


@dataclass(frozen=True, eq=False)
class Entry:
    """One model at one budget, with its experiments there."""

    model: Contestant
    experiments: list[Experiment]

    @cached_property
    def shown(self) -> Experiment:
        """The one that is worst for the model, since each is only a bound. With no attack, the largest."""

        def order(each: Experiment) -> tuple[float, int, bool, bool]:
            run = each.first
            return each.percent if each.robust else 0, -run.data.images, bool(run.stopped), run.suite != "audit"

        return min(self.experiments, key=order)

    @property
    def figure(self) -> str:
        return f"{self.shown.figure.mean:.1f}% ({self.shown.figure.interval})"


@dataclass(frozen=True, eq=False)
class Ranking:
    """The models on one data set under one threat, the best first. Those that were never attacked have no threat."""

    data: str
    threat: Budget | None
    entries: list[Entry]

    @property
    def title(self) -> str:
        return f"{self.threat or 'Not attacked'}: {self.data}"

    @cached_property
    def tests(self) -> list[Paired | None]:
        """Of the leader against each entry, where both hold each image's result on the same images."""
        leader = self.entries[0].shown
        ours, tests = leader.withstood, list[Paired | None]([None])
        for rival in (entry.shown for entry in self.entries[1:]):
            theirs = rival.withstood if rival.first.images_digest == leader.first.images_digest else None
            tests.append(paired_test(ours, theirs) if ours and theirs and len(ours) == len(theirs) else None)
        return tests

    @cached_property
    def rows(self) -> list[Row]:
        """A figure that was not measured is None."""
        return [self._row(entry, test) for entry, test in zip(self.entries, self.tests, strict=True)]

    def _row(self, entry: Entry, test: Paired | None) -> Row:
        shown, run = entry.shown, entry.shown.first
        corrupted = [each for each in entry.model.experiments if each.first.corruptions and _data(each) == self.data]
        fullest = max(corrupted, key=lambda each: sum(row.images for row in each.first.corruptions), default=None)
        return {
            "rank": 1 + sum(other.shown.percent > shown.percent for other in self.entries),
            "model": entry.model.title,
            "robust %": shown.robust,
            "clean %": shown.clean,
            "target success %": shown.success,
            "median least change": _median_least_change(entry),
            "corrupted %": spread(fullest.corrupted if fullest else ()),
            "as logged %": spread(run.logged_accuracy for run in shown.runs),
            "p against the leader": test and Rounded(round(test.p, 12), str(test)),
            "attacks": shown.attacks if self.threat or run.suite != "custom" or run.stopped else None,
            "images": run.data.images,
            "runs": len(shown.runs),
            "weights": run.model.weights_in_use,
            "draws averaged": run.model.averaged_draws if run.model.averaged_draws > 1 else None,
            "warnings": shown.warnings,
            "threat": self.threat and str(self.threat),
            "data": self.data,
        }

    def conclusion(self) -> tuple[str, str]:
        """A sentence on who leads, and those on how far to trust it."""
        first, *others = self.entries
        name, where = first.model.title, f"at {self.threat}" if self.threat else "in clean accuracy"
        most = "a target success of at least " if first.shown.success else "a robust accuracy of at most "
        most *= bool(self.threat)
        if not others:
            lead = f"{name} is the only model {where if self.threat else 'that was not attacked'}, with "
            lead += f"{most or 'a clean accuracy of '}{first.figure}."
        elif others[0].shown.percent == first.shown.percent:
            tied = [each.model.title for each in self.entries if each.shown.percent == first.shown.percent]
            lead = f"No model leads {where}: {_listed(tied)} tie, with {most}{first.shown.figure.mean:.1f}%."
        else:
            lead = f"{name} leads {where}, with {most}{first.figure} against {others[0].figure} for "
            return f"{lead}{others[0].model.title}.", " ".join([*self._evidence(), *self._caveats()])
        return lead, " ".join(self._caveats())

    def _evidence(self) -> Iterator[str]:
        (leader, rival), test = (entry.shown for entry in self.entries[:2]), self.tests[1]
        if test is None:
            yield f"There is no paired test, because {_why_unpaired(leader, rival)}."
            apart = leader.figure.low > rival.figure.high or leader.figure.high < rival.figure.low
            yield "The two intervals do not overlap." if apart else "The two intervals overlap, so it may be chance."
            return
        start, p = (
            f"A paired test on the same {leader.first.data.images:,} images",
            f"p {'= ' * (test.p >= 1e-3)}{test}",
        )
        if not test.supports_lead:
            slight = ", but the lead is under three images" if test.significant else ""
            yield f"{start} does not support that lead ({p}{slight})."
            return
        yield f"{start} supports that lead ({p})."
        rest = list(zip(self.entries[2:], self.tests[2:], strict=True))
        if close := [entry.model.title for entry, test in rest if test and not test.supports_lead]:
            yield f"It does not support the lead over {_listed(close)}."
        if untested := [entry.model.title for entry, test in rest if test is None]:
            yield f"No paired test is possible against {_listed(untested)}."

    def _caveats(self) -> Iterator[str]:
        leader, name = self.entries[0].shown, self.entries[0].model.title
        if unfinished := [entry.model.title for entry in self.entries if entry.shown.first.stopped]:
            yield f"The evaluation of {_listed(unfinished)} is unfinished."
        for rival in self.entries[1:2] if self.threat else ():
            if leader.attacks != rival.shown.attacks:
                yield f"The figure for {name} is from {leader.attacks}, and the next from {rival.shown.attacks}."
            ours, theirs = (each.first.per_image and each.first.per_image.target for each in (leader, rival.shown))
            if self.tests[1] and ours != theirs:
                yield "The two were attacked toward different classes."
        if any(run.findings for run in leader.runs):
            yield f"Read the findings on {name} before trusting its figure."


def rankings(models: Sequence[Contestant]) -> list[Ranking]:
    """Those with a contest first. A model that was attacked on some data is not listed again as unattacked there."""
    fields: dict[tuple[Any, ...], dict[Contestant, list[Experiment]]] = {}
    for model in models:
        attacked = {_data(each) for each in model.experiments if each.robust}
        for each in model.experiments:
            if each.robust or _data(each) not in attacked:
                threat = each.first.threat
                budget = (threat.norm, float(f"{threat.eps:.6g}"), threat.targeted, threat.quantize)
                key = (_data(each), budget if each.robust else ())
                fields.setdefault(key, {}).setdefault(model, []).append(each)
    found = []
    for (data, budget), field in sorted(fields.items(), key=lambda item: item[0]):
        entries = sorted((Entry(*item) for item in field.items()), key=lambda entry: -entry.shown.percent)
        found.append(Ranking(data, entries[0].shown.first.threat if budget else None, entries))
    return sorted(found, key=lambda ranking: (ranking.threat is None, len(ranking.entries) == 1))


def _data(experiment: Experiment) -> str:
    return f"{experiment.first.data.name}, {experiment.first.data.split}"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _why_unpaired(first: Experiment, second: Experiment) -> str:
    known = first.withstood and second.withstood
    if known or first.first.data.images != second.first.data.images:
        return "the two figures are not from the same images"
    return "a report from an earlier release holds no result for each image, and does not say which images it used"


def _median_least_change(entry: Entry) -> Rounded | None:
    """The lowest among its experiments, each averaged over its runs."""
    medians = [
        sum(run.median_least_change or 0 for run in each.runs) / len(each.runs)
        for each in entry.experiments
        if all(run.least_change for run in each.runs)
    ]
    return Rounded(min(medians), entry.shown.first.threat.size_text(min(medians))) if medians else None
