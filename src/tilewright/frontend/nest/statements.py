"""Python statements to tree nodes, in one pass over the function. The bodies of helpers are translated in place.

What a loop's body does to a variable is not known when its first line is translated, nor is it known which of a
scalar's slots will be read. A pass adds what it learns to `Facts`, and is repeated until it learns nothing.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core.diagnostics import suggest
from tilewright.core.scalar import Checked, Expr, Load
from tilewright.frontend.nest import library, objects, storage, values, variables
from tilewright.frontend.nest.arguments import Arguments, helper_source
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.assignments import Assigner, mentioned
from tilewright.frontend.nest.emitter import Emitter, Frame
from tilewright.frontend.nest.expressions import InnerFunction, UnsetRead, stored_names
from tilewright.frontend.nest.facts import Facts
from tilewright.frontend.nest.pending import PendingChecks
from tilewright.frontend.nest.source import NestSource, source_of
from tilewright.frontend.nest.values import Refusal
from tilewright.frontend.nest.variables import ENDED, Meaning, State, Static
from tilewright.tree.nodes import Block, FloatMode, Leave, Node, Scope

Deliver = Callable[[Emitter, Meaning], None]
"""Hands on what the function returns."""
Jump = type[ast.stmt]
"""The kind of statement that leaves a block, such as `ast.Break`."""

_SMALL_ARGUMENT = 16
_library_source = functools.cache(source_of)


@dataclass(slots=True)
class Exit:
    """The end of a loop, of an iteration or of a function, and the states in which jumps arrive there."""

    kind: Jump
    label: str
    result: str = ""
    """For a helper: the variable that holds what it returns."""
    states: list[State] = field(default_factory=list)
    is_used: bool = False
    """Whether a `Leave` names it."""
    is_expected: bool = False
    """Whether one is still to come, which may cut short the iterations of what stands before it."""


class StatementTranslator(Assigner):
    def __init__(
        self, source: NestSource, arguments: Arguments, facts: Facts, mode: FloatMode, deliver: Deliver
    ) -> None:
        super().__init__(source, arguments, facts, mode)
        self.deliver = deliver
        self.exits: list[Exit] = []
        self.raised: dict[str, tuple[type[Exception], str]] = {}
        """By the message of its check: the class and the text of what a `raise` or an `assert` raises."""
        self._callers: list[ast.FunctionDef] = [source.definition]

    def loop_statement(self, statement: ast.For | ast.While) -> None:
        raise NotImplementedError

    def translate(self) -> list[Node]:
        given = self.frame.source.definition.args
        if given.vararg or given.kwarg:
            self.problems.append(self.problem(Refusal("a nest cannot take *args or **kwargs", "Name each parameter.")))
        return self.collect(lambda: self._function_body(self.arguments.meanings, ""))

    def is_irregular(self) -> bool:
        return super().is_irregular() or any(x.is_used or x.is_expected for x in self.exits)

    @contextlib.contextmanager
    def exit(self, kind: Jump, hint: str, result: str = "", is_expected: bool = False) -> Iterator[Exit]:
        """Puts a block around what is emitted meanwhile, if a jump needs one."""
        own = Exit(kind, f"{hint}_{self.number(hint)}", result, is_expected=is_expected)
        start, count, guards = len(self.nodes), len(self.openings), self.place.guards
        self.exits.append(own)
        try:
            yield own
        finally:
            self.exits.pop()
        if own.is_used:
            self.close(count, forces=True)
            body = self.nodes[start:]
            match body:
                case [Block(label="", repeats=True) as loop]:
                    self.nodes[start:] = [replace(loop, label=own.label)]
                case _:
                    self.nodes[start:] = [Block(Scope(tuple(body)), own.label)]
        self.place = replace(self.place, guards=guards)
        self.state = variables.join(self.state, *map(self.in_scope, own.states))

    def jump(self, kind: Jump, tail: Jump | None = None) -> None:
        """`tail` is the kind of jump that would only go where the code goes anyway."""
        target = next((x for x in reversed(self.exits) if kind is x.kind or x.kind is ast.Return), None)
        if target is None or target.kind is not kind:
            raise self.refusal("is not in a loop")
        if kind is not tail:
            target.is_used = True
            self.emit(Leave(target.label))
        target.states.append(self.state)
        self.state = ENDED

    def block(self, statements: Sequence[ast.stmt], tail: Jump | None = None) -> None:
        left = list(statements)
        while left and self.state is not ENDED:
            match left[0]:
                case ast.If(test, then, otherwise) if left[1:] and (_ends(then, tail) or _ends(otherwise, tail)):
                    # What follows becomes the other branch, which leaves nothing to jump over.
                    sides = (then, otherwise + left[1:]) if _ends(then, tail) else (then + left[1:], otherwise)
                    left = [ast.copy_location(ast.If(test, *sides), left[0])]
            count = 1
            if names := self.undecided(left[:1]):
                count = max(n + 1 for n, statement in enumerate(left) if self.undecided([statement]) & names)
            now, left = left[:count], left[count:]
            if names:
                self.split(self.undecided(now), functools.partial(self.block, now, None if left else tail))
            else:
                self._attempt(now[0], None if left else tail)

    def undecided(self, statements: Sequence[ast.stmt]) -> set[str]:
        """The variables in the statements that may name one of several arrays."""
        roots = {variables.root(name) for name, bound in self.state.items() if isinstance(bound, variables.Choice)}
        match statements:
            case [ast.Assign([ast.Name()], value)] if roots:
                return roots & self.keys(mentioned([value]))
        return roots and roots & self.keys(mentioned(statements))

    def _attempt(self, statement: ast.stmt, tail: Jump | None) -> None:
        outside, count, in_flight, name = self.pending, len(self.openings), set(self.in_flight), self.target_name
        self.pending, self.target_name = PendingChecks(self.facts.wanted, len(self.place.guards)), "values"
        origin = self.place.origin
        try:
            with self.at(statement):
                self.place = replace(self.place, origin=self.origin)
                self._statement(statement, tail)
                self.emit()
        except Refusal as refusal:
            (self.unset_reads if isinstance(refusal, UnsetRead) else self.problems).append(self.problem(refusal))
        self.close(count)
        self.pending, self.in_flight, self.target_name = outside, in_flight, name
        self.place = replace(self.place, origin=origin)

    def _statement(self, statement: ast.stmt, tail: Jump | None) -> None:
        match statement:
            case ast.Pass() | ast.AnnAssign(value=None):
                pass
            case ast.Expr(value):
                self.decided(self.meaning(value, may_be_undecided=True), lambda _: None)
            case ast.For() | ast.While():
                self.loop_statement(statement)
            case ast.If(test, then, otherwise):
                self.branch(self.condition(test), lambda: self.block(then, tail), lambda: self.block(otherwise, tail))
            case ast.Assign(targets, value):
                self.assignment_statement(targets, value)
            case ast.AnnAssign(target, ast.expr() as value):
                self.assignment_statement([target], value)
            case ast.AugAssign(target, op, value):
                self.update_statement(target, op, value)
            case ast.Break() | ast.Continue():
                self.jump(type(statement), tail)
            case ast.Return(value):
                returned = self.meaning(value, may_be_undecided=True) if value else Static(None)
                self.decided(returned, functools.partial(self._return, tail=tail))
            case ast.Assert(test, text):
                self._fail_unless(self.condition(test), AssertionError, text)
            case ast.Raise(ast.Call(kind, [text], [])):
                self._raise(kind, text)
            case ast.Raise(ast.Call(kind, [], []) | (ast.Name() as kind)):
                self._raise(kind, None)
            case ast.FunctionDef(name, decorator_list=[]):
                self.store(storage.bind(self, name + self.frame.suffix, self.inner_function(statement)))
            case _:
                raise self.refusal()

    def _raise(self, kind: ast.expr, text: ast.expr | None) -> None:
        found = self.meaning(kind)
        if not (isinstance(found, Static) and isinstance(found.value, type) and issubclass(found.value, Exception)):
            raise Refusal(f"{ast.unparse(kind)} is not a class of exceptions")
        self._fail_unless(values.FALSE, found.value, text)
        self.state = ENDED

    def _fail_unless(self, valid: Expr, kind: type[Exception], text: ast.expr | None) -> None:
        if valid == values.TRUE:
            return
        words = "" if text is None else str(text.value) if isinstance(text, ast.Constant) else ast.unparse(text)
        message = f"{kind.__name__}: {words or self.text}"
        self.raised[message] = kind, words
        unread = Load(f"checked:{self.number('check')}", (), valid.dtype)
        check = Checked(valid, values.TRUE, valid.dtype, message, self.origin)
        self.emit(replace(self.assignment(unread, check), label="check"))

    def _return(self, meaning: Meaning, tail: Jump | None) -> None:
        if name := next(x for x in reversed(self.exits) if x.kind is ast.Return).result:
            self.store(storage.bind(self, name, meaning))
        else:
            self.deliver(self, meaning)
        self.jump(ast.Return, tail)

    def _function_body(self, given: Mapping[str, Meaning], result: str) -> None:
        definition = self.frame.source.definition
        flags = map(variables.set_flag, sorted(self.keys(stored_names(definition.body))))
        self.store([(flag, values.FALSE) for flag in flags if flag.buffer in self.facts.slots])
        self.store([x for name, value in given.items() for x in storage.bind(self, name + self.frame.suffix, value)])
        self.emit()
        with self.exit(ast.Return, definition.name, result):
            end = [] if _ends(definition.body, ast.Return) else [ast.copy_location(ast.Return(None), definition)]
            self.block([*definition.body, *end], ast.Return)

    def inline(self, function: object, arguments: Sequence[Meaning], keywords: Mapping[str, Meaning] = {}) -> Meaning:
        inner = function if isinstance(function, InnerFunction) else None
        is_ours = getattr(function, "__module__", "") == library.__name__
        source = inner.source if inner else _library_source(function) if is_ours else self._source(function)
        if any(_is_same(source.definition, caller) for caller in self._callers):
            raise Refusal(f"{source.name} calls itself, which is not supported in a nest", "Write it as a loop.")
        stands_for = self.frame.stands_for or ((self.origin, self.text) if is_ours else None)
        frame = Frame(source, f"@{self.number('call')}", self.site(source.name), stands_for)
        frame.enclosing = inner.enclosing if inner else None
        given, result = self._parameters(frame, arguments, keywords), self.fresh("result")
        site, caller = self.site("variables"), self.frame
        body = [
            x for x in source.definition.body if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))
        ]
        formula = body[0].value if body and isinstance(body[0], ast.Return) and site not in self.facts.marked else None
        if formula:
            frame.direct = {name: self._cheap(meaning) for name, meaning in given.items()}
        elif not is_ours:
            given = {name: storage.materialized(self, meaning, name) for name, meaning in given.items()}
        self._callers.append(source.definition)
        self.frame = frame
        try:
            if not formula:
                self._function_body(given, result)
            else:
                mark, found = len(self.nodes), self.meaning(formula, may_be_undecided=True)
                if self.is_changed_since(mark, tuple(frame.direct.values())):
                    self.facts.marked.add(site)
                return found
        finally:
            self.frame = caller
            self._callers.pop()
        if self.state is ENDED or result not in self.state:
            raise Refusal(f"{source.name} never returns")
        self.state = {key: bound for key, bound in self.state.items() if not variables.root(key).endswith(frame.suffix)}
        if isinstance(returned := self.state[result], variables.Unusable):
            raise Refusal(f"what {source.name} returns {returned.reason}")
        found = self.taken(result)
        self.in_flight |= {array.buffer for array in _arrays(found) if array.is_stored}
        return found

    def _source(self, function: object) -> NestSource:
        if function not in self.facts.sources:
            source = helper_source(function, self.frame.source)
            assert source
            self.facts.sources[function] = source
        return self.facts.sources[function]

    def _cheap(self, meaning: Meaning) -> Meaning:
        """The argument of a helper that is one formula, which may repeat it."""
        is_small = all(values.is_smaller(expr, _SMALL_ARGUMENT) for expr in storage.expressions_of(meaning))
        return meaning if is_small else storage.settled(self, meaning)

    def _parameters(
        self, frame: Frame, arguments: Sequence[Meaning], keywords: Mapping[str, Meaning]
    ) -> dict[str, Meaning]:
        source = frame.source
        declared, names = source.definition.args, list(source.parameters)
        count = len(names) - len(declared.kwonlyargs)
        if declared.kwarg or (len(arguments) > count and not declared.vararg):
            raise Refusal(f"{source.name} takes " + ("**kwargs" if declared.kwarg else f"{count} argument(s)"))
        given = dict(zip(names[:count], arguments, strict=False))
        for name, meaning in keywords.items():
            if name in given or name not in names:
                raise Refusal(f"{source.name} cannot be given {name}", suggest(name, set(names) - given.keys()))
            given[name] = meaning
        for name in (name for name in names if name not in given):
            if name in source.defaults:
                given[name] = objects.from_python(self, source.defaults[name], name)
            elif name in source.written_defaults:
                given[name] = self._default(frame, source.written_defaults[name])
            else:
                raise Refusal(f"{source.name} is not given {name}")
        return given | ({declared.vararg.arg: tuple(arguments[count:])} if declared.vararg else {})

    def _default(self, frame: Frame, node: ast.expr) -> Meaning:
        caller, self.frame = self.frame, frame
        try:
            return self.meaning(node)
        finally:
            self.frame = caller


def _arrays(meaning: Meaning) -> list[Array]:
    if isinstance(meaning, tuple):
        return [array for part in meaning for array in _arrays(part)]
    return [meaning] if isinstance(meaning, Array) else []


def _is_same(a: ast.FunctionDef, b: ast.FunctionDef) -> bool:
    return (a.name, a.lineno, a.col_offset) == (b.name, b.lineno, b.col_offset)


def _ends(statements: Sequence[ast.stmt], kind: Jump | None) -> bool:
    """Whether the statements always end with a jump of this kind."""
    last = statements[-1] if statements else None
    return (_ends(last.body, kind) and _ends(last.orelse, kind)) if isinstance(last, ast.If) else type(last) is kind
