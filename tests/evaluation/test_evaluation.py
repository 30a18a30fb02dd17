import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from public_models import MASKS, Masked
from scipy import stats
from torch import nn

from neurobust import InputError, Report, evaluate
from neurobust.attacks import BIM, FGSM, PGD, Attack, Distilled, GaussianNoise, Square, Transfer
from neurobust.evaluation import corruption_accuracy, identity, statistics
from tests.miniature import Linear, not_simulated
from tests.paths import ROOT


def test_the_audit_of_an_honest_model_is_exact_and_warns_of_nothing(device):
    model = Linear(5).to(device)
    images, labels = model.problem(100)
    report = evaluate(model, images, labels, eps=0.01, effort=0.3)
    exact = (model.best_margin(images, labels, "linf", 0.01) < 0).float().mean().item()
    assert 0.2 < exact < 0.8
    assert report.robust_accuracy == pytest.approx(exact, abs=0.011)
    assert report.warnings == []


@pytest.mark.parametrize("mask", MASKS)
def test_the_audit_is_not_fooled_by_a_mask(mask, cnn, digits):
    report = evaluate(Masked(cnn, mask), *digits.test[:40], eps=0.3)
    assert report.clean_accuracy > 0.85
    assert report.robust_accuracy < 0.02
    assert bool(report.warnings) == (mask not in ("logits x 1000", "logit noise"))


class Chaotic(nn.Module):
    """Adds noise that depends on the image so sharply that it drowns the gradient."""

    def __init__(self, net, random=True):
        super().__init__()
        self.net, self.random = net, random

    def forward(self, images):
        phase = 2 * torch.pi * torch.rand_like(images) if self.random else 0
        ripple = (1e5 * images + phase).sin().flatten(1).sum(1, keepdim=True)
        return self.net(images) + 0.01 * ripple * torch.linspace(-1, 1, 10)


def test_noisy_gradients_fool_pgd_with_a_warning_and_do_not_fool_the_audit(cnn, digits):
    class Opaque(nn.Module):
        def forward(self, images, model=Chaotic(cnn).requires_grad_(False)):  # noqa: B008  # hidden from BPDA's hooks
            return model(images)

    weak = evaluate(Opaque(), *digits.test[:40], "pgd", eps=0.25)
    strong = evaluate(Opaque(), *digits.test[:40], eps=0.25, unlabelled=digits.train.images, effort=0.2)
    assert weak.robust_accuracy > 0.6
    assert "mostly noise" in weak.warnings[0] and "run the audit" in weak.warnings[0]
    assert strong.robust_accuracy < 0.15
    assert "mostly noise" in strong.warnings[0] and strong.findings[0].bypassed


def test_a_gradient_that_mispredicts_is_reported(cnn, digits):
    (warning,) = evaluate(Chaotic(cnn, random=False), *digits.test[:20], "pgd", eps=0.1).warnings
    assert "of the loss that it predicts" in warning


@pytest.mark.parametrize("count", [200, 5000])
def test_an_attack_that_stalls_is_reported_with_the_attack_that_beats_it(count):
    model = Linear()
    attacks = {"stalled": BIM(4, step_size=0.1), "transfer": Transfer(model)}
    problem = model.problem(count)
    alone = " ".join(evaluate(model, *problem, {"stalled": attacks["stalled"]}, eps=0.03).warnings)
    assert "a single step breaks" in alone and "still falling" in alone
    assert "transfer leaves" in " ".join(evaluate(model, *problem, attacks, eps=0.03).warnings)


def test_a_model_that_survives_any_budget_is_reported():
    class Stubborn(Linear):
        def forward(self, images):
            return super().forward(images) + torch.tensor([100.0, 0])

    report = evaluate(Stubborn(), torch.rand(20, 1, 6, 6), torch.zeros(20, dtype=int), "pgd")
    assert "allows any image at all" in report.warnings[0]


def test_the_audit_uses_the_objective_that_a_model_offers():
    class Sealed(Linear):
        def forward(self, images):
            return torch.eye(2)[super().forward(images).argmax(1).tolist()]

        def adaptive_objectives(self):
            return {"scores": super().forward}

    model = Sealed()
    images, labels = model.problem(50)
    row = evaluate(model, images, labels, eps=0.02, effort=0.2).record["attacks"][0]
    assert row["name"] == "PGD: scores, annealing"
    assert row["accuracy"]["value"] == pytest.approx(
        (model.best_margin(images, labels, "linf", 0.02) < 0).sum().item() / 50
    )


@pytest.mark.parametrize("attacks", ["audit", "pgd", "autoattack-rand", {"noise": GaussianNoise()}], ids=str)
@pytest.mark.parametrize("noise", [0, 0.1])
def test_at_eps_zero_robust_equals_clean(attacks, noise):
    model = Linear(3, noise)
    report = evaluate(model, *model.problem(50), attacks, eps=0)
    assert all(rule["robust"] == rule["clean"] for rule in report.record["accuracy"].values())
    assert (report.clean_accuracy < 0.9) == bool(noise)


def test_choosing_among_many_useless_attacks_does_not_lower_the_figure():
    model = Linear(noise=0.1)
    attacks = {f"noise {n}": GaussianNoise() for n in range(12)}
    report = evaluate(model, *model.problem(400), attacks, eps=1e-4)
    assert report.robust_accuracy == pytest.approx(report.clean_accuracy, abs=0.01)


def test_each_decision_rule_matches_its_closed_form_and_saved_images_give_the_figure(tmp_path):
    model = Linear(noise=0.05)
    images, labels = model.problem(1000)
    report = evaluate(model, images, labels, {"fgsm": FGSM()}, eps=0.005, draws=9)
    report.save(tmp_path)
    saved = torch.from_numpy(np.load(tmp_path / "adversarial.npz")["test_x"])
    chance = torch.special.ndtr(-model.best_margin(saved, labels, "linf", 0) / (0.05 * 2**0.5)).numpy()
    truths = {"expected": chance, "majority": stats.binom.sf(4, 9, chance), "worst_of_n": chance**9}
    for rule, truth in truths.items():
        figure = report.record["accuracy"][rule]["robust"]
        assert figure["low"] < truth.mean() < figure["high"]


@given(st.integers(1, 500), st.floats(0, 1))
def test_intervals_are_wilsons(count, share):
    right = round(share * count)
    ours = statistics.estimate(torch.arange(count) < right)
    assert (ours.low, ours.high) == pytest.approx(stats.binomtest(right, count).proportion_ci(0.95, "wilson"), abs=1e-6)


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=9))
def test_a_majority_needs_more_votes_than_any_other_class(votes):
    expected = votes.count(0) > max(votes.count(other) for other in (-1, 1, 2, 3))
    assert statistics.majority(torch.tensor([votes]), torch.tensor([0])).item() == expected


def test_every_pass_is_counted_and_no_batch_is_too_large():
    model, sizes = Linear(noise=0.01), []
    images, labels = model.problem(30)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    attacks = {"pgd": PGD(3), "square": Square(4), "distilled": Distilled(50, 2, width=2)}
    report = evaluate(model, images, labels, attacks, batch_size=7)
    assert report.record["cost"]["forward"] == sum(sizes)
    assert max(sizes) == 7
    assert [row["backward"] > 0 for row in report.record["attacks"]] == [True, False, False]


def test_sweeps_follow_the_closed_form():
    model = Linear()
    images, labels = model.problem(100)
    attacks = {"slow": BIM(4, step_size=0.25)}
    curves = evaluate(model, images, labels, attacks, eps=0.02, eps_sweep=[0, "3/100"], steps_sweep=[1, 2]).record[
        "curves"
    ]
    for name, budgets in (("eps", [0, 0.02, 0.03]), ("steps", [0.005, 0.01])):
        exact = [(model.best_margin(images, labels, "linf", eps) < 0).sum().item() / 100 for eps in budgets]
        assert [point["accuracy"]["value"] for point in curves[name]] == pytest.approx(exact)


def test_corruptions_are_scored_by_kind_and_severity():
    model = Linear()
    images, labels = model.problem(10)
    rows = corruption_accuracy(model, [("none", 1, images, labels), ("negative", 5, 1 - images, labels)])
    assert [(row["kind"], row["severity"], row["accuracy"]["value"]) for row in rows] == [
        ("none", 1, 1),
        ("negative", 5, 0),
    ]


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_change_the_result(context):
    model = Linear(3)
    problem = model.problem(20)
    expected = evaluate(model, *problem, "pgd").adversarial
    with context():
        assert torch.equal(evaluate(model, *(part.clone() for part in problem), "pgd").adversarial, expected)


def test_a_half_precision_model_is_scored_in_float32_and_stays_as_it_is():
    model = Linear(3)
    problem = model.problem(20)
    found = evaluate(model.bfloat16(), *problem, "pgd").adversarial
    assert model.linear.weight.dtype == torch.bfloat16
    assert torch.equal(found, evaluate(model.float(), *problem, "pgd").adversarial)


class NaNs(Linear):
    def forward(self, images):
        return super().forward(images) * torch.nan


GOOD, LABELS = torch.full((4, 3, 6, 6), 0.5), torch.tensor([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": GOOD * 255}, r"must lie in \[0, 1\]"),
        ({"images": GOOD - 1}, "Normalise inside the model"),
        ({"images": GOOD * torch.nan}, r"must lie in \[0, 1\]"),
        ({"images": GOOD.byte()}, "Divide them by 255"),
        ({"images": GOOD.permute(0, 2, 3, 1)}, "channels last"),
        ({"images": GOOD[:0], "labels": LABELS[:0]}, "no images"),
        ({"images": GOOD[:, :1]}, "fails on images of shape"),
        ({"images": GOOD[:1, :, :1, :1].expand(4, 3, 2000, 2000)}, "limit of 1024"),
        ({"labels": LABELS + 1}, "has 2 classes"),
        ({"labels": LABELS[:3]}, "must be 4 whole numbers"),
        ({"model": NaNs(channels=3)}, "NaN"),
        ({"eps": 8}, "Did you mean 8/255"),
        ({"eps": "8:255"}, "fraction"),
        ({"norm": "l0"}, "linf, l2, l1"),
        ({"attacks": "audi"}, "one of audit"),
        ({"attacks": {"pgd": PGD}}, "of type Attack"),
        ({"unlabelled": GOOD[:, :, :5]}, "unlabelled images have shape"),
    ],
)
def test_bad_input_gets_a_clear_error(change, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"model": Linear(channels=3), "images": GOOD, "labels": LABELS, **change})


@dataclass(frozen=True)
class Watched(Attack):
    """PGD that notes each batch, and can end the process after a given number."""

    def perturb(self, target, images, labels, threat):
        Watched.batches += 1
        if Watched.batches > Watched.limit:
            Watched.stop()
        return PGD(3).perturb(target, images, labels, threat)


def watched_run(folder, limit=99, stop=None, change=lambda model: None, **settings):
    Watched.batches, Watched.limit, Watched.stop = 0, limit, stop
    torch.manual_seed(0)
    model = Linear(noise=0.05)
    images, labels = model.problem(512)
    change(model)
    attacks = {"distilled": Distilled(64, 2, width=2, pgd=PGD(2, targets=1)), "watched": Watched()}
    # With progress, the estimate's trial would add a batch on a slow machine.
    return evaluate(model, images, labels, attacks, **{"eps": 0.01, **settings}, resume_dir=folder, progress=False)


def without_times(report: Report):
    return [
        {k: v for k, v in part.items() if k != "seconds"} for part in (*report.record["attacks"], report.record["cost"])
    ]


def test_a_killed_run_goes_on_to_the_result_of_an_unbroken_one(tmp_path):
    script = f"import os, {__name__} as t; t.watched_run({str(tmp_path)!r}, 2, lambda: os.kill(os.getpid(), 9))"
    folders = [str(ROOT / name) for name in ("", "benchmarks")]
    killed = subprocess.run([sys.executable, "-c", f"import sys; sys.path += {folders!r}; {script}"], check=False)
    assert killed.returncode == -9
    resumed = watched_run(tmp_path)
    assert Watched.batches == 2
    resumed.save(tmp_path / "report")
    unbroken = watched_run(tmp_path)
    assert Watched.batches == 4
    assert torch.equal(resumed.adversarial, unbroken.adversarial)
    assert without_times(resumed) == without_times(unbroken)
    assert len(list(tmp_path.iterdir())) == 2
    unbroken.save(tmp_path / "report")
    assert [path.name for path in tmp_path.iterdir()] == ["report"]


def test_a_smaller_batch_size_keeps_finished_work(tmp_path):
    with pytest.raises(SystemExit):
        watched_run(tmp_path, 2, sys.exit)
    watched_run(tmp_path, batch_size=64)
    assert Watched.batches == 2 * 128 / 64


@pytest.mark.parametrize(
    "other",
    [
        {"eps": 0.02},
        {"seed": 1},
        {"unlabelled": torch.zeros(2, 1, 6, 6)},
        {"change": lambda model: model.linear.weight.data.mul_(1.01)},
        {"change": lambda model: setattr(model, "noise", 0.06)},
    ],
)
def test_saved_work_is_never_mixed_with_another_evaluation(other, tmp_path):
    with pytest.raises(SystemExit):
        watched_run(tmp_path, 2, sys.exit)
    watched_run(tmp_path, **other)
    assert Watched.batches == 4


def test_a_users_attack_is_told_apart_by_its_attributes():
    class Mine(Attack):
        def __init__(self, steps):
            self.steps = steps

    assert identity.digest(Mine(1)) == identity.digest(Mine(1)) != identity.digest(Mine(2))


def test_accuracy_under_noise_is_the_normal_tail_and_leaves_the_headline_alone():
    model = Linear()
    images, labels = model.problem(3000)
    report = evaluate(model, images, labels, {}, "l2", 0.001, noise_sweep=[0.1, 0, 0.05])
    distances = -model.best_margin(images, labels, "l2", 0) / model.linear.weight.diff(dim=0).norm().item()
    for point, deviation in zip(report.record["curves"]["noise"], (0, 0.05, 0.1), strict=True):
        expected = torch.special.ndtr(distances / deviation).mean().item()
        assert (point["at"], point["accuracy"]["value"]) == (deviation, pytest.approx(expected, abs=0.012))
    assert report.robust_accuracy is None


@not_simulated
def test_the_surrogate_breaks_a_model_that_no_trace_can_see_into(cnn, digits):
    inner = Chaotic(cnn).requires_grad_(False)

    def hidden(images):
        with torch._C.DisableTorchFunction():  # as in a compiled extension
            return inner(images)

    report = evaluate(hidden, *digits.test[:40], eps=0.25, unlabelled=digits.train.images, effort=0.2)
    assert report.robust_accuracy < 0.15 and '"Distilled surrogate" did most' in report.warnings[0]
