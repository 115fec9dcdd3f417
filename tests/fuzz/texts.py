"""Damaged loop nests, schedules, layouts, target files, mappings, Timeloop's and TileFlow's files, and options."""

import functools
import inspect
import os
import re
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.nests.cases import CASES
from tests.fuzz.models import whole_models
from tests.fuzz.mutations import mutate_bytes, mutate_text
from tilewright.api.studies import Pins, goal_for, load_study, machine_for, solve
from tilewright.api.sweep.settings import Variants, parse_settings
from tilewright.choose.scratchpad.options import parse_slicing
from tilewright.cli.options import SourceOptions
from tilewright.frontend.nest import import_nest, load_nest
from tilewright.hardware.load import builtin_names, load_target, target_text
from tilewright.hardware.machine import Machine
from tilewright.hardware.units import parse_bandwidth, parse_size
from tilewright.kernel.mapping import has_unknowns
from tilewright.tree.verifier import verify_function

ROOT = Path(__file__).parents[2]
SEEDS = Path(__file__).with_name("seeds")

_FRAGMENTS = [
    *("i", "n", "m", "A", "A[i]", "A[i, n]", "A.shape", "s", "0", "-1", "2.5", "1e400", "True", "None", "'x'", "1j"),
    *("(i, 2)", "()", "math", "math.pi", "np.float32", "np.uint8(3)", "np.uint64(n)", "A.dtype", "10**18", "..."),
    *["i", "n", "A[i, 3]", "s", "2"] * 6,
]
_FORMS = [
    *(f"({{}} {op} {{}})" for op in ("+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "<", "==", "@")),
    *("({} and {})", "({} or {})", "({} is {})", "({} if {} else {})", "(not {})", "(-{})", "(~{})"),
    *("{}[{}]", "A[{}, {}]", "min({}, {})", "max({})", "abs({})", "len({})", "int({})", "round({})", "{}({})"),
    *("math.log({}, {})", "np.zeros({})", "np.ones({}, {})", "np.floor({})"),
]
_STATEMENTS = [
    "A[i, 0] = {}",
    "s = {}",
    "A[i, 1] += {}",
    "s, t = {}",
    "if {}: A[i, 2] = 1",
    "for j in range({}): s = j",
]


def _damaged(text, rng, other=""):
    return mutate_bytes(text.encode(), rng) if rng.random() < 0.05 else mutate_text(text, rng, other).encode()


def _expression(rng, depth):
    if not depth or rng.random() < 0.25:
        return rng.choice(_FRAGMENTS)
    return rng.choice(_FORMS).format(*(_expression(rng, depth - 1) for _ in range(3)))


def damaged_nest(rng):
    """A random program, or a kernel with a slip in it. The file `arguments` says which."""
    if rng.random() < 0.5:
        case, other = rng.sample(CASES, 2)
        text = _damaged("import math\n" + inspect.getsource(case.kernel), rng, inspect.getsource(other.kernel))
        return {"nest.py": text, "arguments": case.name.encode()}
    lines = [rng.choice(_STATEMENTS).format(_expression(rng, rng.randint(2, 3))) for _ in range(rng.randint(1, 2))]
    head = "import math, numpy as np\ndef f(A, n: int, m):\n  s = 0\n  for i in range(8):"
    text = "\n    ".join([head, *lines, "A[i, 4] = s"])
    return {"nest.py": text.encode(), "arguments": rng.choice([b"f4", b"i2", b"f2", b"?"])}


def read_nest(folder):
    kind = (folder / "arguments").read_text()
    case = next((case for case in CASES if case.name == kind), None)
    arguments = case.arguments(8) if case else {"A": np.zeros((8, 8), kind)}
    verify_function(import_nest(load_nest(str(folder / "nest.py")), arguments))
    return arguments


def compile_nest(folder):
    tw.compile(folder / "nest.py", "x86-64-v3", read_nest(folder)).save(folder / "out")


_LAYOUTS = ["d1 // 2, d0, d1 % 2", "d1, d0", "d0 * 5 + d1", "d0 // 2, d1 // 3, d0 % 2, 2 - d1 % 3", "d0, (d0 + d1) % 5"]
_SCHEDULES = [
    "tile(i=2, j=3).parallel('i_tile').unroll('j', 3)",
    "skew('j', 'i', 2).reorder('j', 'i').shift('j', -1)",
    "split('j', 4).vectorize('j_inner', 4).reverse('i').scale('i', 2)",
    "split('i', 2).stage('b', 'i_outer', memory='L1', name='rows')",
    "automatic('feautrier', 'parallelism')",
]


def _scheduled_nest(a, b):
    for i in range(4):
        for j in range(5):
            b[i, j] += a[i, j] * a[3 - i, 4 - j]


def damaged_schedule(rng):
    if rng.random() < 0.5:
        return {"steps": mutate_text(rng.choice(_SCHEDULES), rng, " ".join(_SCHEDULES)).encode()}
    layout = mutate_text(rng.choice(_LAYOUTS), rng, " ".join(_LAYOUTS))
    return {"steps": f"split('i', 4).stage('a', 'i_outer', layout={layout!r})".encode()}


def read_schedule(folder):
    """One that is accepted must also give the nest's result."""
    arrays = {"a": np.arange(20).reshape(4, 5), "b": np.ones((4, 5), np.int64)}
    model = tw.compile(_scheduled_nest, "x86-64-v3", arrays, schedule=(folder / "steps").read_text(encoding="utf-8"))
    found = model.evaluate(arrays)["b"]
    _scheduled_nest(**arrays)
    np.testing.assert_array_equal(found, arrays["b"])


def damaged_target(rng):
    text, other = (target_text(name) for name in rng.sample(builtin_names()[1:], 2))
    return {"target.yaml": _damaged(text, rng, other)}


def read_target(folder):
    target = load_target(folder / "target.yaml")
    Machine.of(target)
    (folder / "again.yaml").write_text(target_text(target), encoding="utf-8")
    load_target(folder / "again.yaml")


def odd_target(rng):
    """One that can be compiled for, with other figures."""
    text = target_text(rng.choice([name for name in builtin_names()[1:] if load_target(name).toolchain]))
    for _ in range(rng.randint(1, 3)):
        found = rng.choice(list(re.finditer(r"(?<=[a-z]: )[\d.]+", text))[1:])
        text = text[: found.start()] + str(rng.choice([0, 1, 2, 3, 4, 8, 100, 256, 1024, 2**20])) + text[found.end() :]
    return {"target.yaml": text.encode(), "net.onnx": rng.choice(whole_models()).SerializeToString()}


def compile_for_target(folder):
    tw.compile(folder / "net.onnx", folder / "target.yaml", threads=2).save(folder / "out")


def damaged_mapping(rng):
    text, other = (path.read_text() for path in rng.sample(sorted(ROOT.glob("examples/mappings/*.yaml")), 2))
    return {"mapping.yaml": _damaged(text, rng, other)}


@functools.cache
def foreign_studies():
    """The files of each. `TILEWRIGHT_FUZZ_SEEDS` names a folder of more, with a folder for each."""
    more = os.environ.get("TILEWRIGHT_FUZZ_SEEDS")
    folders = [*sorted(SEEDS.iterdir()), *(sorted(Path(more).iterdir()) if more else ())]
    studies = [{path.name: path.read_text() for path in sorted(folder.iterdir())} for folder in folders]
    printed = [{**files, "printed.txt": files["printed.txt"]} for files in studies if "printed.txt" in files]
    return [{name: text for name, text in files.items() if name != "printed.txt"} for files in studies] + printed


def damaged_foreign_study(rng):
    files, other = rng.sample(foreign_studies(), 2)
    name = "printed.txt" if "printed.txt" in files else rng.choice(list(files))
    damaged = _damaged(files[name], rng, rng.choice(list(other.values())))
    return {name: text.encode() for name, text in files.items()} | {name: damaged}


_SPARSE_MAPPING = """mapping:
  - {temporal: DRAM, loops: {m: 8, k: 4}}
  - {temporal: buffer, loops: {k: 2, n: 128}}
  - {spatial: buffer, x: {k: 8}, y: {k: 8}}
  - {temporal: registers, loops: {m: 32, n: 2}, bypass: [C]}
  - op: product
"""


def damaged_sparse_study(rng):
    files = {path.name: path.read_text() for path in sorted(ROOT.glob("examples/sparsity/*.yaml"))}
    files["product.yaml"] += _SPARSE_MAPPING
    name, other = rng.sample(list(files), 2)
    return {other: files[other].encode(), name: _damaged(files[name], rng, files[other])}


def read_study(folder):
    """A mapping is checked as its tree is built and costed. Searches are left out, since they are slow by right."""
    study = load_study(sorted(map(str, folder.iterdir())), None, Pins())
    if study.mapping is not None and not has_unknowns(study.mapping):
        solve(study, machine_for(study.target, 1), goal_for(study))


_OPTIONS = {
    "shape": ("input=1x3x224x224", lambda text: SourceOptions("", shape=[text]).shapes),
    "dim": ("batch=1", lambda text: SourceOptions("", dim=[text]).dims),
    "const": ("sr=[16000, 1.5, True]", lambda text: SourceOptions("", const=[text]).consts),
    "size": ("256.5 KiB", parse_size),
    "bandwidth": ("25.6 GB/s", parse_bandwidth),
    "blocks": ("blocks:h_split=2,k_split=1,fuse", parse_slicing),
    "vary": (
        "global_buffer.size=64KiB,128KiB",
        lambda text: [
            Variants(load_target("eyeriss"), "eyeriss").target({name: value})
            for name, values in parse_settings([text]).items()
            for value in values
        ],
    ),
}


def damaged_option(rng):
    name = rng.choice(list(_OPTIONS))
    return {name: mutate_text(_OPTIONS[name][0], rng, target_text("eyeriss")).encode()}


def read_option(folder):
    (path,) = folder.iterdir()
    _OPTIONS[path.name][1](path.read_text(encoding="utf-8"))
