"""A nest is scheduled once for its typical sizes, and is right for all."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright.codegen
from tilewright.codegen.functions import EXACT, dimensions_of_function, print_function
from tilewright.core.affine import affine, minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Position
from tilewright.core.sizes import Dimension, at_sizes, size
from tilewright.hardware.load import load_target
from tilewright.lower.share_ranges import share_ranges
from tilewright.lower.whole_vectors import whole_vectors
from tilewright.pipeline import Options, lower_nest
from tilewright.tree.interpreter import Interpreter, run_function
from tilewright.tree.labels import label_statements
from tilewright.tree.nodes import CORES, LANES, REGISTERS, Assign, Buffer, Function, Loop, Scope, Tile


def product():
    """`C += A @ B`, summed in a scalar that needs an array of its own once the loops are reordered."""
    m, n, depth = sizes = [Dimension(name, 0, 1 << 24, 500) for name in ("m", "n", "depth")]
    shapes = {"C": (m, n), "A": (m, depth), "B": (depth, n)}
    C, A, B = arrays = [Buffer(name, DType.F64, tuple(map(size, shape))) for name, shape in shapes.items()]
    total, (i, j, k) = Buffer("total", DType.F64, (), level=REGISTERS), map(var, "ijk")
    steps = Tile((Loop.over("k", var(depth)),), Assign(total.at(), A.at(i, k) * B.at(k, j), "add"))
    body = Scope((Assign(total.at(), Const(0, DType.F64)), steps, Assign(C.at(i, j), total.at(), "add")), (total,))
    loops = Tile((Loop.over("i", var(m)), Loop.over("j", var(n))), body)
    return label_statements(Function("product", tuple(arrays), loops, tuple((x, (x.low, x.high)) for x in sizes)))


def test_threads_get_contiguous_shares_of_any_length():
    n = Dimension("n", 0, 1 << 24, 500)
    x, i = Buffer("x", DType.I64, (size(n),)), var("i")
    loop = Tile((Loop("i", affine(1), var(n), binding=CORES),), Assign(x.at(i), Position(var("share") + 1), "add"))
    function = share_ranges(Function("fill", (x,), loop, ((n, (n.low, n.high)),)), 3)
    for expected in ([], [0], [0, 3], [0, 1, 2, 3], [0, 1, 1, 2, 2, 3, 3, 3]):
        interpreter = Interpreter()
        interpreter.sizes[n] = len(expected)
        assert run_function(function, {"x": np.zeros(len(expected), np.int64)}, interpreter)["x"].tolist() == expected


@pytest.mark.parametrize(("end", "is_split"), [(120, True), (122, False)])
def test_the_last_vector_is_split_off_unless_it_reaches_past_the_loop(end, is_split):
    n, j = var(Dimension("n", 0, 1 << 24, 500)), var("j")
    x = Buffer("x", DType.F64, (1000,))
    loops = Loop("j", affine(0), minimum(n, end), 4), Loop.over("lane", minimum(4, n - j), LANES)
    function = Function("count", (x,), Tile(loops, Assign(x.at(j + var("lane")), Const(1, DType.F64), "add")))
    assert (whole_vectors(function) != function) == is_split


def test_a_product_has_a_register_tile_and_is_right_at_any_size(tmp_path):
    function = lower_nest(product(), Options(load_target("x86-64-v3"), float_mode="exact", verify=True))
    headers = {"arithmetic.h"}
    text = print_function(function, "product", headers, lambda check: 2)
    assert "stay in registers" in text and "prefetch(A[" in text
    includes = "".join(f'#include "tilewright/{header}"\n' for header in sorted(headers))
    (tmp_path / "product.cpp").write_text(f'{EXACT}\n{includes}using namespace tw;\nextern "C" {text}')
    folder = Path(tilewright.codegen.__file__).with_name("include")
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-Wno-psabi", "-shared", "-fPIC", f"-I{folder}"]
    subprocess.run(["g++", *flags, "product.cpp", "-o", "product.so"], cwd=tmp_path, check=True)
    compiled, generator = ctypes.CDLL(str(tmp_path / "product.so")).product, np.random.default_rng(0)
    for m, n, depth in ((3, 2, 5), (0, 4, 4), (4, 4, 0), (401, 13, 300), (7, 530, 9)):
        sizes = {"$m": m, "$n": n, "$depth": depth}
        arrays = {x.name: generator.integers(9, size=at_sizes(x.shape, sizes)) * 1.0 for x in function.parameters}
        expected = arrays["C"] + arrays["A"] @ arrays["B"]
        if m * n < 100:
            interpreter = Interpreter()
            interpreter.sizes.update(sizes)
            assert np.array_equal(run_function(function, arrays, interpreter)["C"], expected)
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in arrays.values())
        compiled(*pointers, *(sizes[x] for x in dimensions_of_function(function)))
        assert np.array_equal(arrays["C"], expected)
