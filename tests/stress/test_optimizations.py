import drawing_optimizations
import pytest
from stress.amounts import amount


@pytest.mark.parametrize("seed", amount([0, 6, 10, 11, 27], range(600)))
def test_light_code_and_the_best_compute_the_same_bits(seed):
    drawing_optimizations.run_draw(seed)
