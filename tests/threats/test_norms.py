from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from neurobust import InputError, evaluate
from neurobust.attacks import PGD, Square
from neurobust.threats import L1, L2, Linf, Threat
from tests.miniature import Linear


@given(
    st.sampled_from([(Linf(), torch.inf, 1), (L2(), 2, 2), (L1(), 1, torch.inf)]),
    st.floats(1e-3, 1),
    st.integers(0, 99),
)
def test_a_norm_agrees_with_torch_and_its_steepest_change_gains_the_dual_norm(case, eps, seed):
    (norm, order, dual), threat = case, Threat(case[0], eps)
    torch.manual_seed(seed)
    images, gradient = torch.rand(3, 2, 4, 4), torch.randn(3, 2, 4, 4)
    assert torch.allclose(norm.size(gradient), gradient.flatten(1).norm(order, 1))
    assert torch.allclose((norm.steepest(gradient) * gradient).sum((1, 2, 3)), gradient.flatten(1).norm(dual, 1))
    for inside in (threat.project(images + gradient, images), threat.random_start(images)):
        assert norm.size(inside - images).max() <= eps + 1e-6 and 0 <= inside.min() <= inside.max() <= 1


def test_a_norm_whose_projection_breaks_its_own_budget_gives_no_report():
    @dataclass(frozen=True)
    class Wrong(L2):
        def size(self, changes):
            return changes.flatten(1).abs().sum(1)

        def project(self, candidates, images, eps):
            return candidates.clamp(images - eps, images + eps).clamp(0, 1)

        def steepest(self, gradient):
            return gradient.sign()

    model = Linear()
    with pytest.raises(InputError, match=r"Wrong.project left \[0, 1\] or Wrong 0.1"):
        evaluate(model, *model.problem(8), {"pgd": PGD(2)}, Wrong(), 0.1)


def test_an_attack_refuses_a_norm_that_it_does_not_name():
    class LinfOnly(Square):
        norms = (Linf,)

    model = Linear()
    for run in (LinfOnly(), lambda *problem, norm: evaluate(*problem, {"it": LinfOnly()}, norm)):
        with pytest.raises(InputError, match="LinfOnly supports the norms Linf, not L2"):
            run(model, *model.problem(2), norm="l2")


@given(st.floats(0.01, 8), st.integers(0, 99))
def test_the_projection_in_l1_is_the_nearest_point_of_the_ball_within_the_box(eps, seed):
    torch.manual_seed(seed)
    images, candidates = torch.rand(2, 1, 4, 4), 0.5 + torch.randn(2, 1, 4, 4)
    inside = Threat(L1(), eps).project(candidates, images)
    others = Threat(L1(), eps).project(inside + torch.randn_like(inside), images)
    # The nearest point of a convex set sees every other point of it at an obtuse angle from the candidate.
    assert (((candidates - inside) * (others - inside)).flatten(1).sum(1) < 2e-3).all()


@given(st.sampled_from([(Linf(), 0.1), (L2(), 0.1), (L1(), 0.3)]), st.integers(0, 99))
def test_a_rounded_candidate_is_in_8_bits_and_uses_nearly_all_its_budget(case, seed):
    torch.manual_seed(seed)
    threat, images = Threat(*case, quantize=True), torch.randint(40, 215, (3, 2, 4, 4)) / 255
    found = threat.enforce(images + torch.randn_like(images), images)
    sizes = threat.norm.size(found - images)
    assert torch.equal(found, (255 * found).round() / 255)
    assert sizes.min() > 0.93 * threat.eps and sizes.max() <= threat.eps + 1e-6
