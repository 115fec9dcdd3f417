import pytest

from tests.combinations.check import check


@pytest.mark.tools
@pytest.mark.parametrize("seed", range(9))
def test_a_combination_works_or_is_refused_by_name(seed):
    check(seed)
