"""The paired test, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from neurobust.report.paired import paired_test
from neurobust.report.record import Estimate


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (5, 0), (6, 0), (7, 7), (3, 14), (2600, 2400)])
def test_on_right_and_wrong_it_is_mcnemars_exact_test(wins, losses):
    first, second = [1] * wins + [0] * losses + [1, 0], [0] * wins + [1] * losses + [1, 0]
    assert paired_test(first, second).p == pytest.approx(stats.binomtest(wins, wins + losses).pvalue, abs=1e-10)


@pytest.mark.parametrize("draws", [(20, 20), (20, 1), (7, 60), (997, 991)])
def test_on_shares_of_draws_it_is_the_exact_permutation_test(draws):
    random = np.random.default_rng(0)
    for _ in range(3):
        first, second = (
            random.binomial(n, random.uniform(low, 1, 10)) / n for n, low in zip(draws, (0.4, 0), strict=True)
        )
        exact = stats.permutation_test([first - second], np.sum, permutation_type="samples", n_resamples=np.inf)
        assert paired_test(first, second).p == pytest.approx(exact.pvalue, abs=1e-9)


def test_on_many_images_it_agrees_with_the_paired_t_test():
    random = np.random.default_rng(1)
    first, second = random.binomial(20, random.uniform(0, 1, 5000), (2, 5000)) / 20
    assert paired_test(first, second).p == pytest.approx(stats.ttest_rel(first, second).pvalue, abs=0.005)


def test_equal_results_and_a_few_lucky_draws_support_no_lead():
    assert paired_test([1, 0.5], [1, 0.5]) == (0, 1)
    lucky = paired_test([0.05] * 10 + [0] * 90, [0] * 100)
    assert lucky.significant and not lucky.supports_lead
    assert paired_test([0.5] * 10 + [0] * 90, [0] * 100).supports_lead


def test_the_interval_is_wilsons():
    ours, theirs = Estimate.of(20 / 64, 64), stats.binomtest(20, 64).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(theirs)
