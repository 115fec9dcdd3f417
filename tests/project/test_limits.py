"""Past a stated limit, the command line refuses with that limit, within a cap on its memory and processor time."""

import json
import resource
import subprocess
import sys

from tests.frontend.onnx.models import calls, nested_branches, parse
from tests.project.support import ROOT, environment

# One process runs all the commands, since starting it costs more than they do.
RUN_EACH = """
import contextlib, io, json, sys
from tilewright.cli import main

for command in sys.argv[1:]:
    try:
        with contextlib.redirect_stderr(said := io.StringIO()):
            main(command.split())
    except SystemExit as ended:
        print(json.dumps([ended.code, said.getvalue()]))
"""
GROWING_LOOPS = """(float[1] x) => (float[] y) {
    y = Loop (n, "", x) <body = outer (int64 i, bool go, float[] u) => (bool go, float[] v) {
        v = Loop (n, "", u) <body = inner (int64 j, bool on, float[] w) => (bool on, float[] z) {
            z = Concat <axis = 0> (w, x)
        }>
    }>
}"""


def loops(depth):
    lines = ["def f(A):", *(f"for i{level} in range(2):" for level in range(depth)), "A[0] = 1"]
    return "\n".join(" " * level + line for level, line in enumerate(lines))


def cases():
    """By file: its contents, the limit that it passes, and the page that states it."""
    doubling = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    return {
        "tensor.onnx": (parse("(float[99999,99999] x) => (float[] y) { y = Relu (x) }"), "2,147,483,647", "models"),
        "nodes.onnx": (calls(25, 10), "500,000", "models"),
        "subgraphs.onnx": (nested_branches(200), "30", "models"),
        "loop.onnx": (parse(GROWING_LOOPS, n=10**9), "1,024", "models"),
        "loops.onnx": (parse(GROWING_LOOPS, n=1000), "8,192", "models"),
        "loops.py": (loops(17), "16", "loop-nests"),
        "sum.py": ("def f(A):\n A[0] = 1" + " + A[1]" * 5000, "160", "loop-nests"),
        "large.yaml": ("#" * (9 << 20), "8 MiB", "targets"),
        "long.yaml": ("a: [" + "1," * 2_000_000 + "]", "200,000", "targets"),
        "aliases.yaml": (doubling, "200,000", "targets"),
        "deep.yaml": ("a:\n" + "- " * 50_000, "200", "targets"),
    }


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (100, 100))


def test_each_limit_is_stated_and_held(tmp_path):
    files = cases()
    for name, (contents, _, _) in files.items():
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents.SerializeToString())
    commands = [f"compile {name} -o out {'--shape A=4' * name.endswith('.py')}" for name in files]
    done = subprocess.run(
        [sys.executable, "-c", RUN_EACH, *commands],
        cwd=tmp_path,
        env=environment(),
        preexec_fn=capped,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for line, (name, (_, limit, page)) in zip(done.stdout.splitlines(), files.items(), strict=True):
        status, message = json.loads(line)
        assert status == 2 and f"limit of {limit}" in message, (name, message)
        assert limit in (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").partition("## Limits")[2]
    assert not (tmp_path / "out").exists()
