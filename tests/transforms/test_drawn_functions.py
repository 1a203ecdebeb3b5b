"""Short runs of the property tests. `drawing_functions.py` says how to make long ones."""

import pytest
from drawing_functions import check_autograd, check_fusion, check_gradients, check_tuning, run_draw
from stress.amounts import amount


@pytest.mark.parametrize("seed", range(24))
def test_fused_results_match_unfused_ones(seed):
    run_draw(check_fusion, seed)


@pytest.mark.parametrize("seed", range(1000, amount(1005, 1010)))
def test_gradients_match_finite_differences(seed):
    run_draw(check_gradients, seed)


@pytest.mark.parametrize("seed", range(3000, amount(3002, 3003)))
def test_autograd_gives_the_gradients_of_grad(seed):
    run_draw(check_autograd, seed)


@pytest.mark.parametrize("seed", [2000, 2001, 2003])
def test_tuned_results_match_untuned_ones(seed):
    run_draw(check_tuning, seed)
