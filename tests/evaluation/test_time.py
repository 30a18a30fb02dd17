"""The estimate, the time limit and Ctrl-C, on a clock that only the model's passes move."""

import re
import signal
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from neurobust import evaluate
from neurobust.attacks import FGSM, PGD, Attack, Distilled, Transfer
from neurobust.evaluation import schedule
from tests.miniature import Linear


class Slow(Linear):
    """Each image takes 10 ms forward and 10 ms backward."""

    now = 0.0

    def forward(self, images):
        Slow.now += 0.01 * len(images) * (1 + images.requires_grad)
        return super().forward(images)


@pytest.fixture(autouse=True)
def model_time(monkeypatch):
    Slow.now, clock = 0.0, SimpleNamespace(monotonic=lambda: Slow.now, perf_counter=lambda: Slow.now)
    for module in ("runtime.clock", "evaluation.forecast"):
        monkeypatch.setattr(f"neurobust.{module}.time", clock)


def exact(model, images, labels, eps):
    return (model.best_margin(images, labels, "linf", eps) < 0).double().mean().item()


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("attacks", ["audit", {"long": PGD(10_000)}], ids=["audit", "named"])
def test_a_time_limit_is_kept_and_every_image_gets_the_cheapest_attack(attacks, noise):
    model, limit = Slow(noise=noise), 90 if noise else 20
    images, labels = model.problem(100)
    report = evaluate(model, images, labels, attacks, eps=0.01, effort=10, time_limit=limit, progress=False)
    assert 0.7 * limit < Slow.now < 1.05 * limit and report.typed.stopped == "time limit"
    assert len(report.labels) == 100
    assert report.robust_accuracy == pytest.approx(exact(model, images, labels, 0.01), abs=0.06 if noise else 1e-6)


def test_a_limit_stops_passes_through_another_model_and_a_surrogates_training():
    class Hook(Distilled):
        def prepare(self, context):
            with register_optimizer_step_post_hook(lambda *_: Slow()(torch.zeros(9, 36))):
                return super().prepare(context)

    for attack in (Transfer(Slow(), PGD(10**6)), Hook(16, 1, 10**6, 2)):
        Slow.now, model = 0, Linear()
        assert evaluate(model, *model.problem(4), {"a": attack}, time_limit=5, progress=False).typed.stopped
        assert Slow.now < 5.5


def test_a_named_attack_that_fits_gives_the_result_of_no_limit():
    model = Slow()
    arguments = (model, *model.problem(30), {"weak": PGD(1, step_size=0.1)})
    limited, free = (evaluate(*arguments, eps=0.02, time_limit=limit) for limit in (1000, None))
    assert torch.equal(limited.adversarial, free.adversarial) and limited.typed.stopped is None


def test_images_that_cannot_even_be_scored_in_time_are_sampled_and_the_report_says_so():
    model = Slow()
    images, labels = model.problem(5000)
    report = evaluate(model, images, labels, eps=0.01, time_limit=30, progress=False)
    index = list(report.record["per_image"]["index"])
    assert Slow.now < 31.5 and report.typed.stopped == "time limit" and f"for {len(index)} of them" in report.notes[0]
    assert report.robust_accuracy == pytest.approx(exact(model, images[index], labels[index], 0.01))


@pytest.mark.parametrize(("attacks", "noise"), [("audit", 0), ({"pgd": PGD(30)}, 0), ({"pgd": PGD(10)}, 0.01)])
def test_the_estimate_comes_early_and_is_within_a_factor_of_two(attacks, noise, monkeypatch):
    said, model = [], Slow(3, noise)
    monkeypatch.setattr(schedule, "print", lambda text, **_: said.append((Slow.now, text)), raising=False)
    evaluate(model, *model.problem(300), attacks, eps=0.01)
    ((when, text),) = said
    minutes, seconds = map(int, re.search(r"about (\d+):(\d+)", text).groups())
    assert when < 30 and 0.5 < (60 * minutes + seconds) / Slow.now < 2


def test_no_attack_waits_for_the_scoring_draws():
    model, passes = Slow(noise=0.01), []

    class First(Attack):
        def perturb(self, target, images, labels, threat):
            passes.append(target.passes["forward"])
            return images

    evaluate(model, *model.problem(100), {"first": First()}, draws=200, progress=False)
    assert passes[0] < 100 * 20


@dataclass(frozen=True)
class Pressed(FGSM):
    """Ctrl-C is pressed during its second job."""

    def perturb(self, target, images, labels, threat):
        Pressed.jobs += 1
        if Pressed.jobs == 2:
            signal.raise_signal(signal.SIGINT)
        return super().perturb(target, images, labels, threat)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_ctrl_c_gives_a_report_of_what_is_finished_and_the_same_call_goes_on(noise, tmp_path):
    model, Pressed.jobs = Linear(noise=noise), 0
    images, labels = model.problem(256)
    arguments = (model, images, labels, {"fgsm": Pressed()}, "linf", 0.01)
    report = evaluate(*arguments, resume_dir=tmp_path / "work", progress=False)
    assert (report.typed.stopped, report.typed.attacks[0].images) == ("interrupted", 128)
    assert torch.equal(report.adversarial[128:], images[128:]) and report.robust_accuracy < report.clean_accuracy - 0.05
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    report.save(tmp_path / "report")
    resumed = evaluate(*arguments, resume_dir=tmp_path / "work", progress=False)
    assert (Pressed.jobs, resumed.typed.stopped) == (3, None)
    assert resumed.typed.per_image == evaluate(*arguments).typed.per_image


@pytest.mark.parametrize("noise", [0, 0.01])
def test_least_changes_that_were_cut_short_agree_with_the_rest_of_the_report(noise):
    model = Slow(3, noise)
    images, labels = model.problem(100)
    report = evaluate(model, images, labels, "minimal", eps=0.02, time_limit=90 if noise else 20, progress=False)
    rows = {name: torch.tensor(report.per_image[name]) for name in ("clean_prediction", "distance")}
    assert report.typed.stopped and report.typed.draws < 20 and report.robust_accuracy < 0.8
    assert (rows["clean_prediction"] == labels).double().mean() > 0.9
    assert (rows["distance"] > 0.0201).double().mean() == pytest.approx(report.robust_accuracy, abs=0.1 * bool(noise))
    assert (rows["distance"] == 0).double().mean() < 0.06
