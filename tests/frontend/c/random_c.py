"""Random C nests, and their comparison with what GCC makes of the same text.

`python -m tests.frontend.c.random_c --count 1000` runs many.
"""

import argparse
import ctypes
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from tests.choose.polyhedral.random_nests import TINY

TYPES = {"double": np.float64, "float": np.float32, "int": np.int32, "unsigned": np.uint32, "long": np.int64}
TYPES |= {"short": np.int16, "unsigned char": np.uint8}
ARRAYS = {"A": 2, "B": 2, "F": 2, "x": 1, "y": 1}
"""`F` is flattened. Every axis has the length `w`, which no subscript reaches."""
HEADER = """\
#include <math.h>
#include <stdlib.h>
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
static inline int whole(double v) { return v > -100 && v < 100 ? (int)v : 0; }
int taken;
"""
BATCH = 10


class Writer:
    """An `irregular` nest also has `while` and `break`, and `B` holds pointers to its rows."""

    def __init__(self, seed, irregular=False):
        self.random, self.name, self.irregular = random.Random(seed), f"nest_{seed}", irregular
        same = self.pick("double", "float", "int") if self.random.random() < 0.6 else None
        self.types = {name: same or self.pick(*TYPES) for name in (*ARRAYS, "s", "r")}
        self.counter = self.pick("int", "int", "int", "long")

    def pick(self, *choices):
        return self.random.choice(choices)

    def index(self, loops):
        i, j = self.pick(*loops), self.pick(*loops)
        plain = self.pick(i, f"{i} + 1", f"{i} + 2")
        return (
            plain
            if self.random.random() < 0.85
            else self.pick(f"n + m + 2 - {i}", f"{i} + {j}", f"({i} - 3) / 2 + 2", f"{i} % 3", "1")
        )

    def element(self, loops, name=None):
        name = name or self.pick(*ARRAYS)
        if ARRAYS[name] == 1:
            return f"{name}[{self.index(loops)}]", name
        pair = sorted(self.random.sample(loops, 2), reverse=self.random.random() < 0.2) if loops[1:] else loops * 2
        row, column = (self.index([i]) for i in pair)
        return f"F[({row}) * w + {column}]" if name == "F" else f"{name}[{row}][{column}]", name

    def is_float(self, name):
        return self.types[name] in ("double", "float")

    def value(self, loops, depth):
        """The text, and whether it is a float."""
        if not depth or self.random.random() < 0.15:
            text, name = self.element(loops) if self.random.random() < 0.8 else (self.pick("s", "r"),) * 2
            others = (("3", False), ("0.3f", True), ("0.7", True), ("5u", False), (f"({self.pick(*loops)} - 4)", False))
            return (text, self.is_float(name)) if self.random.random() < 0.85 else self.pick(*others)
        (a, p), (b, q) = self.value(loops, depth - 1), self.value(loops, depth - 1)
        if self.random.random() < 0.7:
            return f"({a} {self.pick('+', '-', '*')} {b})", p or q
        if p or q:
            return self.pick(
                f"({a} / 3)",
                f"MIN({a}, {b})",
                f"MAX({b}, {a})",
                f"sqrt(fabs((double){a}))",
                f"({a} / (1.5f + fabsf((float){b})))",
            ) + " * 1.0f", True
        return self.pick(
            f"({a} / (({b} & 7) + 1))", f"({a} % 5)", f"({a} >> 2)", f"({a} ^ {b})", f"MAX({a}, {b})", f"({a} < {b})"
        ), False

    def condition(self, loops):
        i, j = self.pick(*loops), self.pick(*loops, "n - 3", "5")
        on_data = f"{self.value(loops, 0)[0]} > {self.value(loops, 1)[0]}"
        return self.pick(f"{i} < {j}", f"{i} != {j}", f"{i} % 2 == 0", on_data, on_data, f"{i} > 1 && {on_data}")

    def assignment(self, loops, name=None):
        (target, name), (value, is_float) = (
            (name, name) if name else self.element(loops),
            self.value(loops, self.pick(1, 1, 2)),
        )
        if self.random.random() < 0.1:
            other, also = self.value(loops, 0)
            value, is_float = f"({self.condition(loops)} ? {value} : {other})", is_float or also
        if is_float and not self.is_float(name):
            value = f"whole({value})"
        if self.random.random() < 0.1:
            return f"{target} = MAX({target}, {value});"
        return f"{target} {self.pick('=', '=', '+=', '+=', '-=')} {value};"

    def loop(self, outer, depth):
        i = "ijk"[len(outer)]
        first, stop = (
            self.pick("0", "0", "1", *outer[-1:]),
            self.pick("n", "m", "n", "n - 1", "MIN(n, m)", "3", *outer[-1:]),
        )
        head = self.pick(
            *[f"{i} = {first}; {i} < {stop}; {i}++"] * 6,
            f"{i} = {stop} - 1; {i} >= {first}; --{i}",
            f"{i} = {first}; {i} <= {stop} - 1; {i} += 2",
        )
        loops, body = [*outer, i], []
        for _ in range(self.pick(1, 1, 2)):
            if len(loops) < depth and not (body and self.random.random() < 0.5):
                is_sum = self.random.random() < 0.2
                body += [self.assignment(loops, "r").replace("r +=", "r =", 1)] if is_sum else []
                body.append(self.loop(loops, depth))
            elif self.random.random() < 0.15:
                rest = self.pick("", f" else {self.assignment(loops)}")
                body.append(f"if ({self.condition(loops)}) {{ {self.assignment(loops)} }}{rest}")
            else:
                body.append(self.assignment(loops, "r" if self.random.random() < 0.1 else None))
        if self.irregular and self.random.random() < 0.3:
            halving = f"while (s > 1 && {self.condition(loops)}) {{ {self.assignment(loops)} s /= 2; }} s += 3;"
            body.insert(self.random.randint(0, len(body)), self.pick(f"if ({self.condition(loops)}) break;", halving))
        if self.irregular and self.random.random() < 0.3:
            start, test, step = head.split("; ")
            return f"{start}; while ({test}) {{\n" + "\n".join(body) + f"\n{step};\n}}"
        return f"for ({head}) {{\n" + "\n".join(body) + "\n}"

    def known_shape(self):
        """Shapes for which the scheduler has special code, which chance would seldom give."""
        last = self.pick("m", "i", "j", "i + 1")
        (a, _), (b, _) = (self.element([i, "k"], self.pick("B", "F", "B", "A")) for i in "ij")
        term = f"{a} {self.pick('*', '*', '+')} {b}"
        term = term if self.is_float("A") or not (self.is_float("B") or self.is_float("F")) else f"whole({term})"
        product = self.pick(f"A[i][j] += {term};", f"A[i][j] = MAX(A[i][j], {term});")
        rows = "for (i = 1; i < n; i++) for (j = 1; j < m; j++)"
        if self.random.random() < 0.5 or self.is_float("A") != self.is_float("B"):
            columns = f"for (j = 0; j < {self.pick('m', 'i')}; j++)"
            return f"for (i = 0; i < n; i++) {columns} for (k = 0; k < {last}; k++) {product}"

        def near(name):
            return " + ".join(f"{name}[i + {self.pick(-1, 0, 1)}][j + {self.pick(-1, 0, 1)}]" for _ in range(3))

        sweeps = self.pick([("A", "A")], [("A", "B"), ("B", "A")])
        return (
            "for (k = 0; k < m; k++) {\n"
            + "\n".join(f"{rows} {to}[i][j] = ({near(at)}) / 3;" for to, at in sweeps)
            + "\n}"
        )

    def function(self):
        kinds = self.types
        second = f"{kinds['B']} {'**B' if self.irregular else 'B[w][w]'}"
        arrays = f"{kinds['A']} A[w][w], {second}, {kinds['F']} *F, {kinds['x']} x[], {kinds['y']} *y"
        body = self.known_shape() if self.random.random() < 0.2 else self.loop([], self.pick(1, 2, 2, 2, 3))
        after = self.pick("", "", "return r;", "return i;")
        return (
            f"double {self.name}(int n, int m, int w, {arrays}) {{\n{kinds['s']} s = 2;\n{kinds['r']} r = 1;\n"
            f"{self.counter} i = -5, j = -6, k = -7;\n"
            f"#pragma scop\n{body}\n#pragma endscop\n{after or 'return 0;'}\n}}\n"
        )


def _built(text, path, *flags):
    path.write_bytes(text)
    subprocess.run(["gcc", "-w", "-fwrapv", "-shared", "-fPIC", *flags, path, "-o", f"{path}.so", "-lm"], check=True)
    return ctypes.CDLL(f"{path}.so")


def _results(library, writer, n, m, aliased):
    generator, w = np.random.default_rng(n), 2 * (n + m) + 8
    arrays = {
        x: (generator.random(w**axes) * 16 - (0 if "unsigned" in writer.types[x] else 8)).astype(TYPES[writer.types[x]])
        for x, axes in ARRAYS.items()
    }
    for first, second in (("A", "B"), ("x", "y")) if aliased else ():
        arrays[second] = arrays[first] if writer.types[first] == writer.types[second] else arrays[second]
    function = getattr(library, writer.name)
    function.restype = ctypes.c_double
    rows = arrays["B"].ctypes.data + generator.permutation(w) * w * arrays["B"].itemsize
    passed = arrays | {"B": rows} if writer.irregular else arrays
    result = np.array([function(n, m, w, *(ctypes.c_void_p(x.ctypes.data) for x in passed.values()))])
    return [
        np.where(np.isnan(x), 0, x).astype(x.dtype).tobytes() + np.isnan(x).tobytes()
        for x in (*arrays.values(), result)
    ]


def compare(seeds, folder, threads=1, level="-O2", irregular=False):
    """Raises for a nest whose bits differ. Gives why any was left as it was, and how many were reordered."""
    writers = [Writer(seed, irregular) for seed in seeds]
    texts = [writer.function() for writer in writers]
    source = folder / f"original_{seeds[0]}.c"
    original = _built((HEADER + "\n".join(texts)).encode(), source, "-O0", "-ffp-contract=off")
    result = tw.optimize_c(source, TINY, threads)
    counted = result.text.replace(b"  return 1;\n}", b"  ++taken;\n  return 1;\n}")
    ours = _built(counted, folder / f"optimized_{seeds[0]}.c", level, "-march=native", "-fopenmp", "-ffp-contract=off")
    taken = ctypes.c_int.in_dll(ours, "taken")
    for writer, text, outcome in zip(writers, texts, result.regions, strict=True):
        for n, m, aliased in (
            (37, 41, False),
            (70, 19, False),
            (2, 1, False),
            (0, 3, False),
            (1, 0, False),
            (9, 8, True),
        ):
            before = taken.value
            same = _results(ours, writer, n, m, aliased) == _results(original, writer, n, m, aliased)
            assert same, f"differs at n={n}, m={m}:\n{text}{outcome.schedule}"
            assert taken.value > before or outcome.reason or n < 37, f"the new loops do not run:\n{text}"
    return [x.reason for x in result.regions if x.reason], sum("reschedule" in x.schedule for x in result.regions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--level", default="2", help="GCC's -O for the new code")
    parser.add_argument("--irregular", action="store_true", help="with while, break and pointers to rows")
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        for first in range(options.seed, options.seed + options.count, BATCH):
            try:
                left, reordered = compare(
                    range(first, first + BATCH),
                    Path(folder),
                    1 + first // BATCH % 2,
                    f"-O{options.level}",
                    options.irregular,
                )
                print(
                    f"{first} to {first + BATCH - 1} agree; {reordered} reordered",
                    *(f"\n  left: {x.what}" for x in left),
                    flush=True,
                )
            except AssertionError as error:
                failures += 1
                print(error, flush=True)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
