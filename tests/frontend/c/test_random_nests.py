"""Random C nests agree bit for bit with GCC."""

import pytest

from tests.frontend.c.random_c import compare


def test_a_few(tmp_path):
    assert compare(range(20, 24), tmp_path)[0] == []


@pytest.mark.tools
@pytest.mark.parametrize("first", [0, 10, 30, 50])
def test_more_of_them_on_two_threads(first, tmp_path):
    left, reordered = compare(range(first, first + 10), tmp_path, threads=2)
    assert reordered and all("no loop with an effect" in reason.what for reason in left)


@pytest.mark.tools
def test_a_vector_meets_a_scalar_in_a_minimum(tmp_path):
    assert compare(range(740, 750), tmp_path)[1]


@pytest.mark.tools
def test_threads_take_turns_at_a_triangle_and_never_share_a_maximum(tmp_path):
    assert compare([5936, 5898], tmp_path, threads=2)[0] == []
