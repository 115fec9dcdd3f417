"""Checks the rules of the design that ruff and import-linter cannot express. `make lint` runs it."""

import ast
import graphlib
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1] / "src"
MIDDLE = ("hardware", "tree", "kernel", "rewrite", "steps", "cost", "choose", "plan", "lower")
ONLY_CHOOSE = ("choose", "plan", "frontend.mapping", "frontend.timeloop", "frontend.study")
"""These produce schedules. Only steps make loops."""
ENTRY_MAKERS = ("plan.assembly", "plan.wrapping")
"""These write the entry function, which calls the layers."""
NODES = "Tile Scope Loop Assign Call Extern Require Prefetch StartCopy WaitForCopies nest sequence loops_over"


def modules(root):
    for path in sorted(root.rglob("*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        yield name, ast.parse(path.read_text())


def _within(name, packages):
    return any(f"{name}.".startswith(f"tilewright.{package}.") for package in packages)


def constructed_nodes(name, module):
    if not _within(name, ONLY_CHOOSE) or _within(name, ENTRY_MAKERS):
        return
    imports = (x for x in ast.walk(module) if isinstance(x, ast.ImportFrom) and _within(x.module, ["tree"]))
    makers = {alias.asname or alias.name for x in imports for alias in x.names if alias.name in NODES.split()}
    for call in (node for node in ast.walk(module) if isinstance(node, ast.Call)):
        head, _, last = (called := ast.unparse(call.func)).rpartition(".")
        if called in makers or head in makers or (head and last in NODES.split() and not head.startswith("ast")):
            yield f"{name}:{call.lineno}: {called} makes a node of the tree. Write a step, and give that."


def repeated_classes(found):
    places = defaultdict(list)
    for name, module in found.items():
        for node in ast.walk(module) if _within(name, MIDDLE) else ():
            if isinstance(node, ast.ClassDef):
                places[node.name].append(name)
    yield from (f"the class {name} is defined in {' and '.join(x)}" for name, x in places.items() if len(x) > 1)


def import_circles(found):
    """Imports inside functions count, and so do those that only the type checker follows."""
    graph = defaultdict(set)
    for name, module in found.items():
        for node in (node for node in ast.walk(module) if isinstance(node, ast.ImportFrom)):
            sources = (
                f"{node.module}.{x.name}" if f"{node.module}.{x.name}" in found else node.module for x in node.names
            )
            graph[name] |= found.keys() & set(sources)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these modules import each other in a circle: {' <- '.join(error.args[1])}"


def problems(root=ROOT):
    found = dict(modules(root))
    constructed = (problem for name, module in found.items() for problem in constructed_nodes(name, module))
    return [*constructed, *repeated_classes(found), *import_circles(found)]


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
