import pytest
from drawing_python import check
from stress.amounts import amount


@pytest.mark.parametrize("seeds", amount([(10, 11, 14, 15, 17)], [range(10, 14), range(14, 18)]), ids=str)
def test_a_traced_function_means_what_its_python_means(seeds):
    assert sum(map(check, seeds)) >= len(seeds) - 1
