"""A step that runs a softmax, and the sums that it weighs, in one pass over blocks of its axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, minimum, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Apply, Const, Expr, Load, apply
from tilewright.kernel.directive import Name, ScheduleError, Size
from tilewright.kernel.reads import replaced
from tilewright.steps.stage_nests import StageNest, find_scope, stage_nest
from tilewright.steps.step import Step, fresh_name, labels
from tilewright.tree.formula import Reduction, identity
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, may_reorder
from tilewright.tree.regions import ranges_inside, stride
from tilewright.tree.traversal import declarations, map_loads, read_buffers, rewrite, substitute, written_buffers

HIDDEN = -1e30
"""A bias this far below the scores hides its key. One such as -10000 does not, since a score may make up for it."""


@dataclass(frozen=True)
class StreamSoftmax(Step):
    """Computes the scores, their `powers` and every sum over those in a new `loop` over blocks of `size` keys.

        for n: scores[n] = ...                      for loop:
        peak = max(scores)                              for n: scores[n] = ...
        for n: powers[n] = exp(scores[n] - peak)  =>    earlier = peak;  peak = max(earlier, max(scores))
        y = f(sum(powers[n] * v[n]))                    for n: powers[n] = exp(scores[n] - peak)
                                                        y_so_far = y_so_far * exp(earlier - peak) + sum(powers * v)
                                                    y = f(y_so_far)

    With `skip`, the scores must end by adding a bias, and a block is left out if its bias hides all its keys. A query
    that has seen no ordinary key yet holds that up, since it may have to spread its weight over the hidden ones.
    """

    powers: Name
    size: Size
    loop: Name
    skip: bool = False

    def rewrite(self, function: Function) -> Function:
        scope, ranges = find_scope(function, self.powers)
        softmax = softmax_in(scope, self.powers)
        if not may_reorder(softmax.powers.store.float_mode):
            raise ScheduleError("it changes the order of a sum, which only the float modes from fast on allow")
        if self.skip and softmax.bias is None:
            raise ScheduleError(f"{softmax.scores.array} does not end by adding a bias", remedy="Leave out skip.")
        stream = _Stream(self, softmax, function, ranges)
        return replace(function, body=rewrite(function.body, lambda x: stream.scope(scope) if x == scope else x))


@dataclass(frozen=True, slots=True)
class SoftmaxNests:
    scores: StageNest
    peak: StageNest
    powers: StageNest
    sums: tuple[StageNest, ...]
    axis: int
    """That of the keys, in the scores and the powers."""
    before: tuple[Node, ...]
    """The other nests of their scope that need nothing from them."""
    after: tuple[Node, ...]
    """The remaining nests, with the sums in their places."""

    @property
    def keys(self) -> Loop:
        return self.peak.steps[0]

    @property
    def bias(self) -> Expr | None:
        match self.scores.store.value:
            case Apply("add", terms) if self.scores.update:
                return next((x for x in terms if self.scores.update.target not in scalar.loads(x)), None)
        return None

    def keys_of(self, stage: StageNest) -> Loop | None:
        """The stage's loop over the keys, if it has one of the full length."""
        arrays = (self.scores.array, self.powers.array)
        elements = (stage.store.target, *scalar.loads(stage.update.value if stage.update else stage.store.value))
        indices = {x.indices[self.axis] for x in elements if x.buffer in arrays}
        loops = stage.loops if stage.array in arrays else stage.steps
        return next((x for x in loops if indices == {var(x.name)} and x.stop == self.keys.stop), None)

    def row(self, element: Load) -> tuple[Affine | Expr, ...]:
        """Where the peak of a score or a power is."""
        return tuple(Affine() if p == self.axis else index for p, index in enumerate(element.indices))


def softmax_in(scope: Scope, powers_name: str) -> SoftmaxNests:
    """Raises `ScheduleError` unless the scope's children hold a softmax whose powers only sums read."""
    refusal = ScheduleError(f"{powers_name} does not hold the powers of a softmax that only sums read, in plain loops")
    stages = {stage.array: stage for child in scope.children if (stage := stage_nest(child))}
    match (powers := stages.get(powers_name)) and not powers.update and powers.store.value:
        case Apply("exp_to_one", (Apply("sub", (Load() as score, Load() as top)),)) if powers:
            scores, peak = stages.get(score.buffer), stages.get(top.buffer)
        case _:
            raise refusal
    if not scores or not peak or not peak.update or peak.update.combiner != "max" or len(peak.steps) != 1:
        raise refusal
    seen, key = peak.update.value, var(peak.steps[0].name)
    if not isinstance(seen, Load) or seen.buffer != scores.array or seen.indices.count(key) != 1:
        raise refusal
    inner = {scores.array, peak.array, powers.array}
    sums = tuple(x for x in stages.values() if x.array not in inner and powers.array in read_buffers(x.node))
    others = [x for x in scope.children if x not in (scores.node, peak.node, powers.node)]
    late, before, after = set(inner), list[Node](), list[Node]()
    for child in others:
        is_late = bool(late & read_buffers(child))
        (after if is_late else before).append(child)
        late |= _results(child) if is_late else set()
    found = SoftmaxNests(scores, peak, powers, sums, seen.indices.index(key), tuple(before), tuple(after))
    if (
        not inner <= {x.name for x in scope.buffers}
        or not _is_written_once_before_use(scope)
        or not all(map(found.keys_of, (scores, powers, *sums)))
        or (score.indices, top.indices) != (powers.store.target.indices, found.row(score))
        or (peak.store.target.indices, peak.store.value) != (found.row(seen), peak.update.target)
        or not all(_weighs(stage, found, late) for stage in sums)
        or any(inner & read_buffers(x) for x in after if x not in (stage.node for stage in sums))
    ):
        raise refusal
    return found


def _results(child: Node) -> set[str]:
    own = stage.update.target.buffer if (stage := stage_nest(child)) and stage.update else ""
    return set(written_buffers(child)) - {own}


def _is_written_once_before_use(scope: Scope) -> bool:
    """Whether the children may run in any order in which each follows those that it reads from."""
    used: set[str] = set()
    for child in scope.children:
        stage = stage_nest(child)
        if used & (results := _results(child)) or (stage and stage.array in read_buffers(child)):
            return False
        used |= results | read_buffers(child)
    return True


def _weighs(stage: StageNest, softmax: SoftmaxNests, late: set[str]) -> bool:
    """Whether each sum of the stage is of the powers of one row, times values that are known before the softmax."""
    if not stage.update or stage.update.combiner != "add":
        return False
    term, inner = stage.update.value, {softmax.scores.array, softmax.peak.array, softmax.powers.array}
    factors = term.args if isinstance(term, Apply) and term.function == "mul" else (term,)
    needed = [x for x in scalar.loads(term) if x.buffer in late]
    if len(needed) != 1 or factors.count(power := needed[0]) != 1 or power.buffer != softmax.powers.array:
        return False
    row = scalar.variables(replace(power, indices=softmax.row(power)))
    is_read_again = any(x.buffer in inner for x in scalar.loads(stage.store.value))
    return row.isdisjoint(loop.name for loop in stage.steps) and not is_read_again


class _Stream:
    """Builds the new scope. Each new array names the statement that fills it."""

    def __init__(self, step: StreamSoftmax, softmax: SoftmaxNests, function: Function, ranges: Ranges) -> None:
        self.step, self.softmax, self.function = step, softmax, function
        self.buffers, self.taken = declarations(function), labels(function.body)
        self.blocks = Loop.over(self._new(step.loop), softmax.keys.stop.ceil_div(step.size))
        self.ranges = ranges_inside([self.blocks], ranges)

    def _new(self, name: str) -> str:
        if fresh_name(self.function, name) != name or name in self.taken:
            raise ScheduleError(f"the name {name!r} is already in use", remedy="Choose another.")
        self.taken.add(name)
        return name

    def scope(self, old: Scope) -> Scope:
        softmax = self.softmax
        peak, row = softmax.peak, softmax.peak.store.target
        earlier, shrink = (replace(self.buffers[peak.array], name=self._new(x)) for x in ("earlier_peak", "shrink"))
        was = earlier.at(*row.indices)
        # A finite start keeps a block of scores that are all minus infinity from giving NaN.
        lowest = Const(float(np.finfo(row.dtype.numpy).min), row.dtype)
        starts = [peak.each(row, lowest, self._new(f"{peak.array}_start"))]
        block = [
            self._in_block(softmax.scores),
            peak.each(was, row, earlier.name),
            self._in_block(peak.storing(row, apply("max", was, peak.store.value))),
            peak.each(shrink.at(*row.indices), apply("exp_to_one", was - row), shrink.name),
            self._in_block(softmax.powers),
        ]
        ends, partials = {}, []
        for stage in softmax.sums:
            assert stage.update
            power = next(x for x in scalar.loads(stage.update.value) if x.buffer == softmax.powers.array)
            partials.append(partial := self._partial_sums(stage))
            own, total = partial.at(*(var(loop.name) for loop in stage.loops)), stage.update.target
            starts.append(stage.each(own, identity("add", own.dtype), self._new(f"{stage.label}_start")))
            block.append(self._in_block(stage.storing(own, own * shrink.at(*softmax.row(power)) + total)))
            result = replaced(stage.store.value, total, own)
            ends[stage.node] = stage.each(stage.store.target, result, self._new(f"{stage.label}_end"))
        cut = (softmax.scores.array, softmax.powers.array)
        body = Scope(tuple(block), (*(self._block_of(self.buffers[x]) for x in cut), earlier, shrink))
        blocks = Tile((self.blocks,), self._unless_hidden(body) if self.step.skip else body)
        children = (*softmax.before, *starts, blocks, *(ends.get(x, x) for x in softmax.after))
        return replace(old, children=children, buffers=(*(x for x in old.buffers if x.name not in cut), *partials))

    def _block_of(self, buffer: Buffer) -> Buffer:
        shape = tuple(min(self.step.size, n) if p == self.softmax.axis else n for p, n in enumerate(buffer.shape))
        return replace(buffer, shape=shape, layout=buffer.layout and Layout.ordered(shape, buffer.order))

    def _partial_sums(self, stage: StageNest) -> Buffer:
        """It has an axis for each loop of the stage, and is stored in the order of the stage's result."""
        assert stage.update
        target, ranges = stage.store.target, ranges_inside(stage.loops, self.ranges)
        shape = tuple(interval(loop.stop, ranges)[1] for loop in stage.loops)
        strides = [abs(stride(target, self.buffers[stage.array], x.name, ranges) or 0) for x in stage.loops]
        layout = Layout.ordered(shape, sorted(range(len(shape)), key=lambda p: (shape[p] > 1, -strides[p])))
        return Buffer(self._new(f"{stage.label}_so_far"), stage.update.target.dtype, shape, layout)

    def _cut(self, loops: Sequence[Loop], keys: Loop) -> list[Loop]:
        left = minimum(self.step.size, keys.stop - var(self.blocks.name) * self.step.size)
        return [replace(x, stop=simplify(left, self.ranges)) if x == keys else x for x in loops]

    def _in_block(self, stage: StageNest) -> Node:
        softmax, keys = self.softmax, self.softmax.keys_of(stage)
        assert keys
        own = var(keys.name)

        def local(x: Load) -> Load:
            if x.buffer not in (softmax.scores.array, softmax.powers.array):
                return x
            return replace(x, indices=tuple(own if p == softmax.axis else i for p, i in enumerate(x.indices)))

        cut = replace(stage, loops=tuple(self._cut(stage.loops, keys)), steps=tuple(self._cut(stage.steps, keys)))
        return map_loads(substitute(cut.built(), {keys.name: own + var(self.blocks.name) * self.step.size}), local)

    def _unless_hidden(self, block: Scope) -> Scope:
        scores, peak, bias = self.softmax.scores, self.softmax.peak, self.softmax.bias
        keys = self.softmax.keys_of(scores)
        assert bias is not None and keys
        highest, least = (Buffer(self._new(x), bias.dtype, (), level=REGISTERS) for x in ("top_bias", "least_peak"))
        loops = [x for x in self._cut(scores.loops, keys) if x.name in scalar.variables(bias)]
        bias = scalar.substitute(bias, {keys.name: var(keys.name) + var(self.blocks.name) * self.step.size})
        tests = (
            self._extreme(highest, "max", loops, bias),
            self._extreme(least, "min", peak.loops, peak.store.target),
        )
        is_hidden = apply("le", highest.at() - apply("min", least.at(), 0), HIDDEN)
        return Scope((*tests, replace(block, guard=apply("not", is_hidden))), (highest, least))

    def _extreme(self, result: Buffer, combiner: str, loops: Sequence[Loop], term: Expr) -> Node:
        total = Reduction(combiner, (), term).result
        store = Assign(result.at(), total, label=result.name, float_mode=self.softmax.powers.store.float_mode)
        update = replace(store, target=total, value=term, combiner=combiner)
        register = Buffer(total.buffer, total.dtype, (), level=REGISTERS)
        return StageNest(store, (), store, tuple(loops), update, register).built()
