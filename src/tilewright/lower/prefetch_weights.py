"""Starts a layer's first copies of weights before the layer ahead of it, where the scratchpad has room for both.

call first(...)                                 start kernel_cache <- kernel
call second(..., kernel, kernel_cache)    =>    call first(...)
    start kernel_cache <- kernel                wait
                                                call second(..., kernel, kernel_cache)
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tilewright.core.affine import Affine
from tilewright.hardware.target import Memory
from tilewright.lower.allocate import block_of, live_buffers, with_buffers
from tilewright.lower.dead_code import remove_dead_statements
from tilewright.tree.copies import PREFETCH_CHANNEL
from tilewright.tree.liveness import Lifetime
from tilewright.tree.nodes import Buffer, Call, Function, Node, Program, Scope, StartCopy, WaitForCopies
from tilewright.tree.packing import first_gap
from tilewright.tree.traversal import can_fail, declarations, read_buffers, walk, written_buffers


def prefetch_weights(program: Program, scratchpad: Memory | None, alignment: int = 64) -> Program:
    """The program's buffers must have their offsets."""
    if scratchpad is None or not isinstance(program.entry.body, Scope):
        return program
    entry = _flattened(program.entry.body)
    functions = {function.name: function for function in program.functions}
    calls = defaultdict(list)
    for call in walk(entry):
        if isinstance(call, Call):
            calls[call.function].append(call)
    live = {buffer.name: (buffer, lifetime) for buffer, lifetime in live_buffers(program)}
    buffers = declarations(program.entry)
    # A run that ends early, at a failed check, must leave no copy under way.
    safe = {name for name, x in functions.items() if not can_fail(x.body)}
    after_call = {id(b) for a, b in itertools.pairwise(entry.children) if isinstance(a, Call) and a.function in safe}
    starts: defaultdict[int, list[StartCopy]] = defaultdict(list)
    for name, sites in calls.items():
        if not all(id(call) in after_call for call in sites):
            continue
        for copy in _opening_copies(functions[name]):
            moved = [_in_caller(copy, functions[name], call, buffers) for call in sites]
            if all(x.source.buffer in program.constants for x in moved) and _make_room(
                moved, live, scratchpad, alignment
            ):
                for call, start in zip(sites, moved, strict=True):
                    starts[id(call)].append(start)
                functions[name] = _without(functions[name], copy)
    children: list[Node] = []
    for child in entry.children:
        if id(child) in starts:
            children[-1:] = [*starts[id(child)], children[-1], WaitForCopies(PREFETCH_CHANNEL)]
        children.append(child)
    body = replace(entry, children=tuple(children))
    program = replace(
        program,
        entry=replace(program.entry, body=body),
        functions=tuple(map(remove_dead_statements, functions.values())),
    )
    return with_buffers(program, {name: buffer for name, (buffer, _) in live.items()})


def _flattened(scope: Scope) -> Scope:
    """Dissolves the scopes that only declare a call's working memory."""
    children, buffers = list[Node](), list(scope.buffers)
    for child in scope.children:
        if isinstance(child, Scope) and child == Scope(child.children, child.buffers):
            child = _flattened(child)
            children += child.children
            buffers += child.buffers
        else:
            children.append(child)
    return replace(scope, children=tuple(children), buffers=tuple(buffers))


def _opening_copies(function: Function) -> list[StartCopy]:
    """The copies that always run, from the start of a parameter to the start of untouched working memory."""
    body = function.body
    if not isinstance(body, Scope) or body.guard is not None:
        return []
    working = {buffer.name for buffer in function.parameters[len(function.parameters) - function.scratch :]}
    found = []
    for child in body.children:
        if isinstance(child, StartCopy) and child.target.buffer in working:
            at_start = all(index == Affine() for index in child.target.indices + child.source.indices)
            found += [child] if at_start else []
        working -= read_buffers(child) | written_buffers(child)
    return found


def _in_caller(copy: StartCopy, function: Function, call: Call, buffers: Mapping[str, Buffer]) -> StartCopy:
    arguments = dict(zip((parameter.name for parameter in function.parameters), call.arguments, strict=True))
    target, source = (buffers[arguments[end.buffer]] for end in (copy.target, copy.source))
    ends = (buffer.at(*[0] * len(buffer.shape)) for buffer in (target, source))
    return StartCopy(next(ends), next(ends), copy.run, copy.strides, PREFETCH_CHANNEL)


def _make_room(
    copies: list[StartCopy], live: dict[str, tuple[Buffer, Lifetime]], scratchpad: Memory, alignment: int
) -> bool:
    """Finds each target a place that is also free during the call before. It changes nothing unless all have one."""
    trial = dict(live)
    for copy in copies:
        buffer, lifetime = trial.pop(copy.target.buffer)
        block = block_of(buffer, Lifetime(lifetime.first - 1, lifetime.last), alignment)
        offset = first_gap(block, ((block_of(*x, alignment), x[0].offset or 0) for x in trial.values() if x[0].level))
        if not buffer.level or (scratchpad.size is not None and offset + block.size > scratchpad.size):
            return False
        trial[buffer.name] = replace(buffer, offset=offset), block.lifetime
    live.update(trial)
    return True


def _without(function: Function, copy: StartCopy) -> Function:
    assert isinstance(function.body, Scope)
    children = tuple(child for child in function.body.children if child is not copy)
    return replace(function, body=replace(function.body, children=children))
