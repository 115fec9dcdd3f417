import pytest

from tests.combinations.check import check

SEEDS = [4, 8, 18, 21, 22, 24, 26, 34, 71, 91, 109]
"""These are quick, and between them they have each source, each option and most kinds of target."""


@pytest.mark.tools
@pytest.mark.parametrize("seed", SEEDS)
def test_a_combination_works_or_is_refused_by_name(seed):
    check(seed)
