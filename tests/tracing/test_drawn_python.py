import pytest
from drawing_python import check


@pytest.mark.parametrize("first", [10, 14])
def test_a_traced_function_means_what_its_python_means(first):
    assert sum(map(check, range(first, first + 4))) >= 3
