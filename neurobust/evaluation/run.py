"""`evaluate`: the one path by which every robustness figure is made."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from neurobust.attacks import Attack, Threat
from neurobust.data.batches import check_order
from neurobust.data.store import ImageStore
from neurobust.errors import InputError
from neurobust.evaluation import identity, stock, summary
from neurobust.evaluation.findings import notes_for
from neurobust.evaluation.least_change import nearest_of
from neurobust.evaluation.quantizing import check_rounding
from neurobust.evaluation.reading import Reader, Sample
from neurobust.evaluation.schedule import Schedule
from neurobust.evaluation.suites import suite_for
from neurobust.evaluation.summary import Subject
from neurobust.inspection.context import Array, Context, attacking
from neurobust.inspection.frozen import Model, as_module
from neurobust.report import Report
from neurobust.runtime.clock import Clock
from neurobust.runtime.seeds import derive_seed, seeded
from neurobust.runtime.settings import at_least, require
from neurobust.stock import Pretrained
from neurobust.stock.normalisation import Channels
from neurobust.storage.jobs import SavedJobs
from neurobust.threats import Norm
from neurobust.threats.targets import checked_targets

_RETURNED_BYTES = 2**27  # the most adversarial images that come back as a tensor, unless the images came as one
_CPU = torch.device("cpu")


def evaluate(
    model: Model | str,
    images: Array | ImageStore | Dataset[Any] | Iterable[Any],
    labels: Array | None = None,
    attacks: str | Mapping[str, Attack] = "audit",
    norm: Norm | str = "linf",
    eps: float | str | None = None,
    seed: int = 0,
    unlabelled: Array | None = None,
    *,
    targets: int | Array | Sequence[int] | None = None,
    quantize: bool = False,
    mean: Channels | None = None,
    std: Channels | None = None,
    effort: float = 1.0,
    time_limit: float | None = None,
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

    Ctrl-C during the attacks returns a report of what is finished, which says so.

    Args:
        model: Maps NCHW images in [0, 1] to logits, or names a stock model, such as `timm/resnet18.a1_in1k`. It may
            be random. It is left as it was found.
        images: Floats in [0, 1], NCHW. Or a Dataset or DataLoader of images and labels, read a batch at a time.
        labels: The class of each image of an array.
        attacks: `audit`, `quick`, `minimal`, `pgd`, `autoattack`, `autoattack-rand`, a paper's suite, or a dict of
            attacks.
        norm: `linf`, `l2`, `l1`, or a `Norm` of your own.
        eps: The budget, such as `8 / 255`. The default is 8/255 for Linf, 0.5 for L2 and 12 for L1.
        seed: Fixes every random choice.
        unlabelled: Images like those under test, to distil a surrogate on. uint8 is fine here.
        targets: The class that attacks must take the images to: one for all, or one each. See `target_success`.
        quantize: Keeps every attacked image in 8 bits, so that it survives a PNG file.
        mean: With `std`, for a model that expects (images - mean) / std. The budget stays in pixels. A model of timm
            or transformers gets its own by default.
        std: One value, or one for each channel.
        effort: Multiplies the steps and queries of `audit`, `quick`, `minimal` and `pgd`.
        time_limit: Seconds for the whole call. The report has the best bound that fitted, and says if it was cut short.
        draws: Draws of a random model that each image is scored on.
        eps_sweep: Further budgets at which to run the attacks, for a curve.
        steps_sweep: Numbers of steps at which to run PGD, for a curve.
        noise_sweep: Standard deviations of Gaussian noise at which to measure accuracy, for a curve.
        subject: Names for the report.
        batch_size: The most images in one pass. The default is 128 on a CPU and 512 on a GPU, fewer if they are large.
        resume_dir: Keeps finished work here until the report is saved, so that the same call goes on after a
            kill or Ctrl-C. A run with a `time_limit` keeps none.
        distributed: Shares the work among the ranks of torch.distributed. Each must make the same call.
        progress: Prints an estimate of the time, and shows a bar.
    """
    require(bool, quantize=quantize)
    threat = Threat.parse(norm, eps, targets is not None, quantize)
    budgets = [Threat.parse(norm, budget).eps for budget in eps_sweep]
    schedule = Schedule(suite_for(attacks, threat), effort, draws, budgets, list(steps_sweep), list(noise_sweep))
    require(Integral, seed=seed)
    require(Real, time_limit=time_limit or 1)
    at_least(1, draws=draws, steps_sweep=min(steps_sweep, default=1))
    at_least(0, noise_sweep=min(noise_sweep, default=0))
    at_least(0.001, effort=effort, time_limit=time_limit)
    if budgets and not attacks:
        raise InputError("eps_sweep runs the attacks at each budget, and there are none.")
    check_order(images, targets)
    clock, seed = Clock(time_limit), int(seed)
    model = stock.on_best_device(Pretrained(model)) if isinstance(model, str) else as_module(model)
    declared = stock.declared_for(model)
    with seeded(derive_seed(seed, "first images"), _CPU):  # a loader may shuffle
        reader = Reader(images, labels, declared)
    first = images if isinstance(images, Tensor) else reader.first[0]  # a function runs where its images are
    with attacking(
        model, first, reader.first[1], threat, seed, unlabelled, batch_size, distributed, progress, mean, std, clock
    ) as context:
        work, subject = context.work, stock.named(subject or Subject(), model, declared, context.target)
        subject.names_of(context.target.num_classes)  # refuses the wrong number before any work
        subject.origins_of(reader.count)
        if work.ranks > 1 and len(set(work.of_each_rank(identity.digest(reader.first[1], reader.count)))) > 1:
            raise InputError(
                "The ranks were given different images. Give each all of them, with no DistributedSampler."
            )
        aims = None if targets is None else checked_targets(targets, reader.count, context.target.num_classes)
        context = replace(context, targets=None if aims is None else aims[: len(context.labels)])
        count = schedule.plan(context, reader.count, reader.seconds)
        with schedule.showing(context):
            with seeded(derive_seed(seed, "images"), _CPU):
                sample = reader.read(count, lambda: clock.now_doing("reading"))
            context, saved = (
                context.on(sample.images, sample.labels, None if aims is None else aims[sample.places]),
                None,
            )
            check_rounding(context, min(filter(None, (threat.eps, *budgets)), default=math.inf))
            if resume_dir is not None and time_limit is None:
                saved = work.store = SavedJobs(Path(resume_dir).expanduser() / _key(context, schedule))
            state, probe, findings = schedule.run(context)
            findings = [*stock.findings_for(context, subject), *findings]
            notes = [*schedule.notes, *stock.notes_for(context), *notes_for(state)]
            subject, curves = _with_origins(subject, sample), schedule.curves
            report = summary.report_of(
                state, probe, model, subject, attacks, effort, curves, findings, notes, stopped=clock.stopped
            )
    if isinstance(images, Array) or 4 * context.images.shape.numel() <= _RETURNED_BYTES:
        report.adversarial = (nearest_of(state) or state).images[:]
    report.on_saved = saved.delete if saved and work.rank == 0 and not clock.stopped else None
    return report


def _key(context: Context, schedule: Schedule) -> str:
    sweeps = (schedule.budgets, schedule.steps, schedule.deviations)
    return identity.of_jobs(context, schedule.suite, schedule.effort, schedule.draws, sweeps)


def _with_origins(subject: Subject, sample: Sample) -> Subject:
    """Those that the caller gave win over what the data set knows."""

    def picked(given: Any, known: Sequence[Any]) -> Sequence[Any]:
        return known if given is None else [given[place] for place in sample.places.tolist()]

    return replace(
        subject, indices=picked(subject.indices, sample.indices), sources=picked(subject.sources, sample.sources)
    )
