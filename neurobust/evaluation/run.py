"""`evaluate`: the one path by which every robustness figure is made."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from numbers import Integral
from pathlib import Path

import torch

from neurobust.attacks import Attack, Threat
from neurobust.errors import InputError
from neurobust.evaluation import identity, summary, sweeps
from neurobust.evaluation.findings import findings_for, notes_for
from neurobust.evaluation.probe import run_probe
from neurobust.evaluation.suites import AUDITS, suite_for
from neurobust.evaluation.summary import Subject
from neurobust.evaluation.worst_case import WorstCase
from neurobust.inspection.context import Array, attacking
from neurobust.inspection.frozen import Model, as_module
from neurobust.report import Report
from neurobust.runtime.settings import at_least, require
from neurobust.storage.jobs import SavedJobs
from neurobust.threats import Norm


def evaluate(
    model: Model,
    images: Array,
    labels: Array,
    attacks: str | Mapping[str, Attack] = "audit",
    norm: Norm | str = "linf",
    eps: float | str | None = None,
    seed: int = 0,
    unlabelled: Array | None = None,
    *,
    effort: float = 1.0,
    draws: int = 20,
    eps_sweep: Sequence[float | str] = (),
    steps_sweep: Sequence[int] = (),
    noise_sweep: Sequence[float] = (),
    subject: Subject | None = None,
    batch_size: int | None = None,
    resume_dir: str | Path | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Report:
    """Attacks a model and scores each image's worst case, in float32 and eval mode, on the model's device.

    Args:
        model: Maps NCHW images in [0, 1] to logits. It may be random. It is left as it was found.
        images: Floats in [0, 1], NCHW.
        labels: The class of each image.
        attacks: `audit`, `quick`, `pgd`, `autoattack`, `autoattack-rand`, a paper's suite, or a dict of attacks.
        norm: `linf`, `l2`, or a `Norm` of your own.
        eps: The budget, such as `8 / 255`. The default is 8/255 for Linf and 0.5 for L2.
        seed: Fixes every random choice.
        unlabelled: Images like those under test, to distil a surrogate on. uint8 is fine here.
        effort: Multiplies the steps and queries of `audit` and `pgd`.
        draws: Draws of a random model that each image is scored on.
        eps_sweep: Further budgets at which to run the attacks, for a curve.
        steps_sweep: Numbers of steps at which to run PGD, for a curve.
        noise_sweep: Standard deviations of Gaussian noise at which to measure accuracy, for a curve.
        subject: Names for the report.
        batch_size: The most images in one pass. The default is 128 on a CPU and 512 on a GPU, fewer if they are large.
        resume_dir: Keeps finished work here until the report is saved, so that the same call goes on after a
            kill.
        distributed: Shares the work among the ranks of torch.distributed. Each must make the same call.
        progress: Shows progress bars for long stages.
    """
    threat, subject, model = Threat.parse(norm, eps), subject or Subject(), as_module(model)
    suite, saved = suite_for(attacks, threat), None
    budgets = [Threat.parse(norm, budget).eps for budget in eps_sweep]
    at_least(1, draws=draws, steps_sweep=min(steps_sweep, default=1))
    at_least(0, noise_sweep=min(noise_sweep, default=0))
    at_least(0.001, effort=effort)
    require(Integral, seed=seed)
    if budgets and not attacks:
        raise InputError("eps_sweep runs the attacks at each budget, and there are none.")
    with attacking(model, images, labels, threat, int(seed), unlabelled, batch_size, distributed, progress) as context:
        target, work = context.target, context.work
        subject.names_of(target.num_classes)  # refuses the wrong number before any work
        settings = {"threat": threat, "attacks": attacks, "effort": effort, "draws": draws}
        if resume_dir is not None:
            inputs = (target.model, identity.behaviour(context), context.images, context.labels, context.pool)
            rest = (
                seed,
                budgets,
                list(steps_sweep),
                list(noise_sweep),
                target.habits.batch_dependent and target.batch_size,
                work.ranks,
                work.device.type,
            )
            key = identity.digest(inputs, settings, rest, version("neurobust"), str(torch.__version__))
            saved = work.store = SavedJobs(Path(resume_dir).expanduser() / key)

        state, probe = WorstCase(context, draws, bool(attacks or budgets or len(steps_sweep))), run_probe(context)

        laps = suite(state, probe, effort)
        curves = {"steps": sweeps.over_steps(state, steps_sweep)}
        curves["eps"] = sweeps.over_eps(state, budgets, lambda other: suite(other, probe, effort))
        curves["noise"] = sweeps.over_noise(state, noise_sweep)
        findings, notes = findings_for(state, probe, laps, attacks in list(AUDITS)), list(notes_for(state))
        report = summary.report_of(state, probe, model, subject, attacks, effort, curves, findings, notes)
        report.on_saved = saved.delete if saved and work.rank == 0 else None
        return report
