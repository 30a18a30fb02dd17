"""Says what was seen in a model, where, what got past it, and what to do next."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

import torch

from neurobust.attacks.race import Lap, helpful
from neurobust.evaluation import checks, statistics
from neurobust.evaluation.probe import PROBE_DRAWS, Probe
from neurobust.evaluation.worst_case import WorstCase
from neurobust.inspection.repairs import Repair
from neurobust.inspection.rules import Cut, Iterates, Quiet, Rule, Saturation
from neurobust.inspection.trace import Site
from neurobust.report.record import Finding

_AUDITED = "Quote the audit's figure, as an upper bound, and not that of PGD or AutoAttack."
_NOT_AUDITED = "This report's robust accuracy may be far too high: run the audit suite and trust the lower figure."
_UNDERFLOW = 104  # beyond this lead, a softmax in float32 is exactly 0 or 1


def findings_for(
    state: WorstCase, probe: Probe, laps: Sequence[Lap], audited: bool, may_attack: bool = True
) -> list[Finding]:
    """None on an ordinary classifier. Outside an audit, some checks run attacks of their own if they `may_attack`."""
    findings = list(_of_use(state))
    if not state.outcomes or state.context.threat.eps == 0:
        return findings
    trust, own = _AUDITED if audited else _NOT_AUDITED, next((lap for lap in laps if lap.repair == Repair()), None)
    better = helpful(laps)
    # A deep network's gradient may mispredict, but it hides nothing if following it broke every image.
    blind = any(each.gains.any() for each in state.outcomes if each.stage.attack.access != "white-box")
    symptoms = [] if probe.misleading and not (better or blind or len(state.unbroken())) else list(_symptoms(probe))
    causes = list(_causes(state, probe, better, bool(symptoms)))
    for rule, site, others in causes:
        lap = next((lap for lap in better if lap.repair.has(rule)), better[0] if better else None)
        seen = rule.seen.format(
            call=site.call
        ) + f" There {'is 1 more such place' if others == 1 else f'are {others} more such places'}." * bool(others)
        findings.append(
            Finding(
                kind=rule.kind,
                seen=" ".join([seen, *(symptoms if site is causes[0][1] else ())]),
                module=site.module,
                source=f"{PurePath(site.file).name}:{site.line}" if site.file else None,
                code=site.code or None,
                bypassed=_bypassed(state, lap, own) if audited else None,
                advice=f"{rule.advice} {trust}",
            )
        )
    if not causes and (symptoms or better):
        seen = " ".join(symptoms) or "Another gradient does more harm than the model's own."
        bypassed = _bypassed(state, better[0] if better else None, own) if audited else None
        findings.append(Finding(kind="gradient masking", seen=seen, bypassed=bypassed, advice=trust))
    lead = float(state.clean_leads.amax(1).abs().median())
    if state.context.target.habits.probabilities and lead > _UNDERFLOW:
        findings.append(
            Finding(
                kind=Saturation.kind,
                seen=f"The model's last softmax is saturated: the top logit leads by {lead:.0f} on the median image, "
                "so the probabilities are exactly 0 and 1, and have no gradient.",
                advice="Attack the logits before it, as every built-in attack here does. Distrust figures from "
                "attacks on the probabilities, or on the cross-entropy.",
            )
        )
    for seen in (
        *checks.outdone(state),
        *(checks.of_named_attacks(state, probe) if may_attack and not audited else ()),
    ):
        findings.append(Finding(kind="weak attack", seen=seen, advice=trust))
    return findings


def _causes(
    state: WorstCase, probe: Probe, better: list[Lap], symptoms: bool
) -> Iterator[tuple[type[Rule], Site, int]]:
    """For each kind that is telling in itself, or that the evidence points to: its first site, and how many more."""
    sites = state.context.target.trace.sites
    if any(site.rule is Iterates for site in sites):  # its steps and cuts are all part of one thing
        sites = [site for site in sites if site.rule in (Iterates, Quiet)]
    for rule in sorted(dict.fromkeys(site.rule for site in sites), key=lambda rule: rule is Quiet):
        own = [site for site in sites if site.rule is rule]
        # No graph ends inside a custom function, whose own backward pass may be exact.
        telling = [site for site in own if site.call in rule.telling and not (site.custom and rule is Cut)]
        repaired = any(lap.repair.has(rule) for lap in better[:2])
        if rule is Quiet:
            shown = (probe.agreement < 0.9 and not probe.missing) or bool(better)
        else:
            shown = bool(telling) or repaired or (symptoms and not any(lap.repair.rules for lap in better))
        if shown:
            yield rule, (telling or own)[0], len({(site.file, site.line) for site in own}) - 1


def _symptoms(probe: Probe) -> Iterator[str]:
    if probe.missing:
        kind, share = ("NaN or infinite", probe.not_finite) if probe.not_finite else ("zero or missing", probe.zero)
        yield f"The gradient is {kind} on {share:.0%} of the images probed, so attacks that follow it cannot move."
    if probe.noisy:
        yield (
            f"Two estimates of the gradient at one image, of {PROBE_DRAWS} draws each, have a cosine of "
            f"{probe.agreement:z.2f}: the gradient is mostly noise."
        )
    if probe.misleading:
        yield f"A short step along the gradient gains {probe.linearity:.0%} of the loss that it predicts."


def _bypassed(state: WorstCase, lap: Lap | None, own: Lap | None) -> str:
    strongest = max(state.outcomes, key=lambda outcome: float(outcome.gains.sum()))
    clean = statistics.expected(state.clean_predictions, state.context.labels).mean()
    total = f"In all, the audit took accuracy from {clean:.1%} to {state.correct.mean():.1%}."
    if (targets := state.context.targets) is not None:
        total = f"In all, the audit took {statistics.expected(state.predictions, targets).mean():.1%} to their targets."
    total += f' Its stage "{strongest.stage.name}" did most of that.'
    if lap is None or own is None:
        return f"No repair clearly beat the model's own gradient. {total}"
    return (
        f"On {lap.images} images that the model gets right, {lap.steps} steps of PGD leave {own.accuracy:.0%} with its "
        f"own gradient, and {lap.accuracy:.0%} with {lap.repair}. {total}"
    )


def _of_use(state: WorstCase) -> Iterator[Finding]:
    """What bears on every figure, attacked or not."""
    target, labels = state.context.target, state.context.labels
    clean, chance = statistics.estimate(statistics.expected(state.clean_predictions, labels)), 1 / target.num_classes
    if len(labels) >= 20 and clean.high < 0.75 and (clean.low < 1.5 * chance or clean.value < 0.02):
        yield Finding(
            kind="chance accuracy",
            seen=f"Clean accuracy is {clean.value:.1%}, and chance is {chance:.1%}, so the robust figure means little.",
            advice="Check that the classes are in the model's order, that labels count from 0 and not from 1, and that "
            "the model does its own normalisation of images in [0, 1].",
        )
    if target.habits.batch_dependent:
        count = len(state.context.batches(torch.arange(len(labels))))
        yield Finding(
            kind="batch",
            seen="The answer for an image depends on the other images in its batch. Each was therefore attacked and "
            f"scored in one fixed batch, all of it attacked. The images were cut in order into batches of nearly "
            f"equal size, {count} in all.",
            advice="State the batch size with the figure. If this is not meant, look for BatchNorm in train mode.",
        )
    if target.habits.remembers:
        yield Finding(
            kind="memory",
            seen="The model's answers depend on earlier calls. Its state was therefore put back before each call.",
            advice="The figures are for the model as it was given, and not for one that has adapted to a stream.",
        )


def notes_for(state: WorstCase) -> Iterator[str]:
    """How the model was run, where that is not obvious."""
    target = state.context.target
    if target.habits.probabilities:
        yield "The model gives probabilities. Attacks climb the logits behind them."
    if target.habits.shared_draws:
        yield "The model may draw once for a whole call, so each draw was a call of its own."
    if target.habits.ignores_seeds:
        yield "The model's randomness ignores seeds, so this run cannot be repeated exactly."
    if training := [name for name, module in target.model.named_modules() if getattr(module, "training", False)]:
        yield f"These modules were in train mode inside a model in eval mode, and stayed so: {', '.join(training[:8])}."
