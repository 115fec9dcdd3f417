import pytest

from tests.combinations.check import check

SEEDS = [3, 4, 7, 8, 17, 22, 31, 37, 56, 72, 90, 162, 180]
"""These are quick, and between them they have each option, and most sources and kinds of target."""


@pytest.mark.tools
@pytest.mark.parametrize("seed", SEEDS)
def test_a_combination_works_or_is_refused_by_name(seed):
    check(seed)
