"""`tw.jit` is called like the original, whatever the arrays' sizes, strides and overlaps, and raises what it raises."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.nest.functions import assert_agree, assert_same

GAIN = 2.0
TABLE = np.arange(4.0)


def smear(source, target, scale=1.0):
    for i in range(1, source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] += scale * source[i - 1, j]
    return target


smear_compiled = tw.jit(smear, schedule="none")


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def test_one_version_takes_every_size_and_stride():
    compiled = tw.jit(smear, schedule="none")
    views = [lambda a: a, np.transpose, lambda a: a[::-1, 1::2], lambda a: a[:0], lambda a: a[:, :1], unaligned]
    for view in views:
        ours, theirs = (np.random.default_rng(0).random((2, 19, 21)) for _ in range(2))
        source, target = view(ours[0]), view(ours[1])
        assert compiled(source, scale=3.0, target=target) is target
        assert_same(target, smear(view(theirs[0]), view(theirs[1]), 3.0))
        assert_same(ours, theirs)
    assert_agree(compiled, smear, [np.broadcast_to(np.arange(3.0), (4, 3)), np.zeros((5, 6))])
    assert len(compiled.sources) == 1


@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a, a),
        lambda a: (a[:-1, :-1], a[1:, 1:]),
        lambda a: (a[::-1], a.T),
        lambda a: (a[:, ::2], a[:, 1::2]),
        lambda a: (a.copy(), np.lib.stride_tricks.as_strided(a, a.shape, (8, 8))),
        lambda a: (a.view(np.int64), a),
    ],
)
def test_arguments_may_overlap(views):
    ours, theirs = (np.random.default_rng(0).random((6, 6)) for _ in range(2))
    for _ in range(2):
        smear_compiled(*views(ours))
        smear(*views(theirs))
    assert_same(ours, theirs)


def gather(a, where, out):
    if len(where) > len(out):
        raise KeyError("out is too short")
    for i in range(len(where)):
        out[i] = a[where[i]] // int(a[0]) + 1 // int(a[0])


def test_errors_are_pythons_and_name_their_line():
    compiled, a, line = tw.jit(gather), np.arange(1, 5), gather.__code__.co_firstlineno + 4
    assert_agree(compiled, gather, [a, np.array([3, -1, -4, 0]), np.zeros(4)])
    for array, where in ((a, 4), (a, -5), (a, 1 << 62), (a, -(1 << 63)), (a[:0], 0)):
        with pytest.raises(IndexError, match=f"^test_jit.py:{line}: `a.*` is out of bounds") as caught:
            compiled(array, np.array([where]), np.zeros(1))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), tw.TilewrightError)
    with pytest.raises(ZeroDivisionError, match=f"^test_jit.py:{line}: "):
        compiled(a - 1, a - 1, np.zeros(4))
    with pytest.raises(KeyError, match="out is too short"):
        compiled(a, a - 1, np.zeros(2))
    with pytest.raises(ValueError, match="out is read-only"):
        compiled(a, a - 1, np.broadcast_to(0.0, 4))
    with pytest.raises(TypeError, match="out"):
        compiled(a, a)
    with pytest.raises(tw.TilewrightError, match="parameter a is a list"):
        compiled([1], a, a)


def test_shapes_broadcast_or_fail_as_in_numpy():
    def add(a, b):
        return a + b

    compiled = tw.jit(add)
    for shapes in ((3, 3), (0, 0), (3, 1), (0, 1)):
        assert_agree(compiled, add, [np.arange(float(n)) for n in shapes])
    with pytest.raises(ValueError, match="shapes do not match"):
        compiled(np.zeros(2), np.zeros(3))


def amplify(x):
    return GAIN * x


def test_a_change_to_a_global_or_a_helper_is_seen(monkeypatch):
    def look_up(i):
        return amplify(TABLE[i])

    compiled = tw.jit(look_up)
    assert compiled(3) == 6
    monkeypatch.setitem(globals(), "TABLE", TABLE.copy())
    TABLE[3] = 5
    assert (compiled(3), len(compiled.sources)) == (10, 1)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert compiled(3) == 15
    monkeypatch.setitem(globals(), "amplify", lambda x: -x)
    assert compiled(3) == -5


@pytest.mark.tools
def test_a_new_process_finds_its_version_until_a_helper_changes(tmp_path):
    script = "import sys, tilewright as tw, other\n@tw.jit\ndef f(x):\n  return other.g(x)\n"
    (tmp_path / "main.py").write_text(script + "print(f(2.0), 'islpy' in sys.modules)")
    printed = []
    for factor in (3, 3, 40):
        (tmp_path / "other.py").write_text(f"K = {factor}\ndef g(x):\n  return K * x\n")
        environment = {**os.environ, "TILEWRIGHT_CACHE": str(tmp_path / "cache")}
        printed += [subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment, text=True)]
    assert printed == ["6.0 True\n", "6.0 False\n", "80.0 True\n"]


def test_what_cannot_be_compiled_is_refused_at_its_line():
    def helper(n):
        return [n].pop()

    with pytest.raises(tw.TilewrightError, match=f"test_jit.py:{helper.__code__.co_firstlineno + 1}: `.n..pop`"):
        tw.jit(lambda n: helper(n))(1)
    with pytest.raises(tw.TilewrightError, match="no option 'thread'\n  Did you mean 'threads'"):
        tw.jit(thread=2)


def test_a_square_has_the_bits_of_the_c_librarys_power():
    def squares(a):
        for i in range(len(a)):
            a[i] = a[i] ** 2

    assert_agree(tw.jit(squares), squares, [np.random.default_rng(0).lognormal(0, 20, 200_000)])


def test_arrays_that_are_joined_do_not_broadcast():
    @tw.jit
    def joined(a, b):
        return np.concatenate((a, b))

    with pytest.raises(ValueError, match="shapes do not match"):
        joined(np.ones((2, 3)), np.ones((2, 1)))


def through_views(a):
    flat, joined, turned, dense = a.ravel(), a.reshape(-1), a.T.ravel(), np.ascontiguousarray(a)
    flat[0] += 1
    joined[1] += 10
    turned[2] += 100
    dense[1, 1] += 1000


def test_an_arguments_strides_decide_between_a_view_and_a_copy():
    compiled = tw.jit(through_views, schedule="none")
    for part in (lambda x: x, lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:, :3]):
        wanted, found = np.zeros((4, 6)), np.zeros((4, 6))
        through_views(part(wanted))
        compiled(part(found))
        np.testing.assert_array_equal(found, wanted)
