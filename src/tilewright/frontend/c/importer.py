"""From a region to a tree whose sizes are still plain names, with all that was noted on the way."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import Number, Shape
from tilewright.core.scalar import Expr, Load
from tilewright.frontend.c.clang import Syntax, Unsupported, descendants, parts
from tilewright.frontend.c.extents import find_rows
from tilewright.frontend.c.loops import Translator
from tilewright.frontend.c.regions import Region
from tilewright.frontend.c.statements import RESULT
from tilewright.frontend.c.variables import LONG_SIZE, Findings, Place, Touch, Variable
from tilewright.frontend.nest.scalars import declare_scalars
from tilewright.tree import traversal
from tilewright.tree.labels import label_statements
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Node, Scope, Tile
from tilewright.tree.polyhedra import is_affine

MAX_STATEMENTS = 2000
_MOST_PASSES = 12
_LONGEST_TEMPORARY = 60


@dataclass(frozen=True, slots=True)
class Translation:
    notes: Translator
    body: Node
    """Its local arrays have no shapes yet."""
    touches: Mapping[Variable, Sequence[Touch]]
    """The accesses of each array."""
    updated: Mapping[str, Variable]
    """The scalars from outside that the region changes, by the names of their parameters."""
    result: Buffer | None
    """The parameter that takes what the function returns."""

    @property
    def region(self) -> Region:
        return self.notes.region

    def is_local(self, array: Variable) -> bool:
        return array.declaration["id"] in self.region.declared

    def row_lengths(self, array: Variable) -> tuple[Affine, ...]:
        """The inner extents of a flattened array."""
        rows = self.notes.findings.rows.get(array.name)
        return rows.extents if rows else ()

    def scalars(self, body: Node) -> list[Buffer]:
        """The parameters without axes that `body` uses."""
        used = traversal.read_buffers(body) | traversal.written_buffers(body) | traversal.free_variables(body)
        given = {**self.notes.scalars, **self.updated}
        found = [Buffer(name, variable.type.dtype, ()) for name, variable in given.items() if name in used]
        return [*found, self.result] if self.result else found

    def function(self, parameters: Sequence[Buffer], body: Node, shapes: Mapping[str, Shape]) -> Function:
        """`shapes` has those of the local arrays."""

        def declared(node: Node) -> Node:
            if not isinstance(node, Scope):
                return node
            kept = (x for x in node.buffers if x.level or x.name in shapes)
            return replace(node, buffers=tuple(replace(x, shape=shapes.get(x.name, ()), level=REGISTERS) for x in kept))

        origin = replace(self.region.origin, file=PurePath(self.region.origin.file).name)
        function = Function(self.region.name, tuple(parameters), traversal.rewrite(body, declared), origin=(origin,))
        return label_statements(function)


def translate(region: Region, pins: Mapping[str, Number] | None, flat: Collection[str] = ()) -> Translation:
    """Without `pins`, the macros that bound loops are sizes as well. The arrays in `flat` keep one axis."""
    if (
        sum(
            node.get("kind") in ("BinaryOperator", "CompoundAssignOperator") and "=" in node["opcode"]
            for node in descendants(*region.statements)
        )
        > MAX_STATEMENTS
    ):
        raise Unsupported(region.function, f"the region passes the limit of {MAX_STATEMENTS} statements")
    findings, searched = Findings(pins or {}), dict[object, object]()
    findings.macros = set() if pins is not None else _size_macros(Translator(region, findings))
    for _ in range(_MOST_PASSES):
        before, translator = (
            replace(findings, macros=set(findings.macros), rows=dict(findings.rows)),
            Translator(region, findings),
        )
        try:
            nodes = translator.block(region.statements)
        except RecursionError:
            raise Unsupported(region.function, "the region passes the limit of depth for expressions") from None
        except Unsupported:
            if findings.macros == before.macros:
                raise
            continue
        touches: dict[Variable, list[Touch]] = {}
        for touch in translator.touches:
            touches.setdefault(touch.array, []).append(touch)
        for array, own in touches.items():
            accesses = frozenset((touch.subscripts[0].index, touch.place) for touch in own)
            if len(array.type.extents) == 1 and array.text not in flat and searched.get(array.name) != accesses:
                searched[array.name] = accesses
                findings.rows.pop(array.name, None)
                findings.rows |= {array.name: rows} if (rows := find_rows(own)) else {}
        findings.sizes, findings.protecting = _sizes(translator), _protecting(touches)
        if findings == before:
            return _with_scalars(translator, nodes, touches)
    raise Unsupported(region.function, "the sizes and the constants of the region cannot be told apart")


def _size_macros(translator: Translator) -> set[str]:
    nodes = list(descendants(*translator.region.statements))
    if any(
        node.get("kind") == "VarDecl" and "[" in node["type"].get("desugaredQualType", node["type"]["qualType"])
        for node in nodes
    ):
        return set()  # The tree has only the value of a local array's extent, and not the macro that gave it.
    heads = (part for node in nodes if node.get("kind") in ("ForStmt", "WhileStmt") for part in parts(node)[:-1])
    numbers: list[Syntax] = [node for node in descendants(*heads) if node.get("kind") == "IntegerLiteral"]
    return {translator.macro_of(node) for node in numbers if int(node["value"]) >= LONG_SIZE} - {""}


def _sizes(translator: Translator) -> set[str]:
    indices = [x for rows in translator.findings.rows.values() for x in rows.extents]
    indices += [
        *translator.bounds,
        *(x for touch in translator.touches for x in touch.indices if isinstance(x, Affine)),
    ]
    return {name for index in indices for name in index.variables if name in translator.scalars}


def _protecting(touches: Mapping[Variable, Sequence[Touch]]) -> set[str]:
    """The conditions on data under which an element is accessed that is not accessed without them."""

    def encloses(outer: Place, inner: Place) -> bool:
        tested: set[Expr] = {guard for guard in inner.guards if is_affine(guard)}
        return inner.loops[: len(outer.loops)] == outer.loops and set(outer.guards) <= tested

    return {
        test
        for own in touches.values()
        for touch in own
        for test in touch.place.tests
        if not any(other.indices == touch.indices and encloses(other.place, touch.place) for other in own)
        or any(isinstance(index, Expr) for index in touch.indices)
    }


def _without_temporaries(node: Node) -> Node:
    """`t = a * b; s += t` becomes one statement, which the scheduler can take for a product or run in vectors."""
    if not isinstance(node, Scope) or not node.buffers or not all(x.level for x in node.buffers):
        return node
    local, known = {buffer.name for buffer in node.buffers}, dict[Expr, Expr]()

    def written_out(expr: Expr) -> Expr:
        return scalar.rewrite(expr, lambda part: known.get(part, part))

    *temporaries, last = node.children or (node,)
    for step in temporaries:
        if not isinstance(step, Assign) or step.target.buffer not in local:
            return node
        value = written_out(scalar.apply(step.combiner, step.target, step.value) if step.combiner else step.value)
        if sum(1 for _ in scalar.walk(value)) > _LONGEST_TEMPORARY:
            return node
        known[step.target] = value
    if not isinstance(last, Assign) or last.target.buffer in local:
        return node
    store = traversal.map_own_expressions(last, written_out)
    if traversal.read_buffers(store) & local:
        return node
    return store if node.guard is None else Scope((store,), guard=node.guard)


def _with_scalars(
    translator: Translator, nodes: list[Node], touches: Mapping[Variable, Sequence[Touch]]
) -> Translation:
    """A scalar from outside is copied in and, if its value is wanted, out. Copies that nothing reads are dropped."""
    region, updated = translator.region, dict[str, Variable]()
    before, after = list[Node](), list[Node]()
    for key, variable in translator.variables.items():
        if key in translator.changed and key not in region.declared and not variable.type.extents:
            name = translator.fresh(f"{variable.name}_value") if key in translator.counters else variable.name
            slot, updated[name] = translator.slot(key), variable
            before.append(translator.store(slot, Load(name, (), slot.dtype), variable.declaration))
            if region.is_live_after(key):
                after.append(translator.store(Load(name, (), slot.dtype), slot, variable.declaration))
    everything = list(traversal.walk(Scope((*before, *nodes, *after))))
    loads = (x for node in everything for expr in traversal.expressions(node) for x in scalar.loads(expr))
    slots = {x.buffer: Buffer(x.buffer, x.dtype, (), level=REGISTERS) for x in loads if ":" in x.buffer}
    result = slots.pop(RESULT, None)
    body = traversal.rewrite(declare_scalars([*before, *nodes, *after], list(slots.values())), _without_temporaries)
    loops = {loop.name for node in traversal.walk(body) if isinstance(node, Tile) for loop in node.loops}
    stores = (node.target.buffer for node in traversal.walk(body) if isinstance(node, Assign))
    used = {*traversal.read_buffers(body), *stores, *loops}
    names = {}
    for name in dict.fromkeys(x.name for x in traversal.local_buffers(body) if x.level):
        wanted = name.partition(":")[0]
        is_free = wanted in updated and wanted not in used
        names[name] = wanted if is_free else translator.fresh(wanted)
        used.add(names[name])
    updated = {name: variable for name, variable in updated.items() if name not in names.values()}
    if result:
        result = Buffer(translator.fresh("result"), result.dtype, ())
        names[RESULT] = result.name
    return Translation(translator, traversal.rename_buffers(body, names), touches, updated, result)
