"""The arguments of one call, as a list of arrays and numbers, and the guard that recognizes calls with their types."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from tilewright.api.jit.surroundings import ABSENT, Surroundings
from tilewright.core.diagnostics import TilewrightError

DOCS = "docs/loop-nests.md"
Sharing = tuple[tuple[tuple[int, ...], bool], ...]
"""The groups of arrays that share memory, by their numbers, each with whether all in it are the same array."""

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_SHARING_WORK = 1 << 16
_VIEWS_OR_COPIES = ("ravel", "reshape", "ascontiguousarray")
"""An array's strides decide whether these copy it. A function that names one has a version for each spacing."""

Spacing = tuple[tuple[int, bool], ...]
"""An array's axes from the widest stride down, each with whether a gap lies between its entries."""


def spacing(array: np.ndarray[Any, Any]) -> Spacing:
    if array.flags.c_contiguous:
        return ()
    found, reach = [], array.itemsize
    for number in sorted(range(array.ndim), key=lambda number: abs(array.strides[number])):
        is_long = array.shape[number] > 1
        found.append((number, is_long and array.strides[number] != reach))
        reach = array.strides[number] * array.shape[number] if is_long else reach
    return tuple(reversed(found))


class Miss:
    """What a version gives in place of a result, before it has changed anything, if the call is not for it."""


OTHER, OVERLAP = Miss(), Miss()
MAY_OVERLAP, OTHER_SIZES = -1, -2
"""The statuses of a call that is not for this version. Positive ones are failed checks."""


@dataclass(frozen=True, slots=True)
class Leaf:
    """An array or a number among the arguments, or an array that a global name holds."""

    name: str
    value: Any
    path: str
    """The Python expression for it, in the guard."""


class Call:
    def __init__(self, function: FunctionType, arguments: Mapping[str, Any], surroundings: Surroundings) -> None:
        self.function, self.surroundings = function, surroundings
        self.leaves: list[Leaf] = []
        self.tests: list[str] = []
        """The conditions that other arguments of the same types meet."""
        self.constants: dict[str, object] = {}
        """The objects that the tests name."""
        self.spacings: dict[str, Spacing] = {}
        """By its path, how each array lies in memory, if the function can tell."""
        self._types: list[str] = []
        self.arguments = {name: self._take(name, value, name) for name, value in arguments.items()}
        """Each is a leaf, a tuple of such, or what is known at compile time."""
        self.outer = [self._take(name, array, self.named(array)) for name, array in surroundings.arrays]
        self.values = [leaf.value for leaf in self.leaves]
        self.key = "\n".join([surroundings.text, *self._types])

    @staticmethod
    def functions_among(values: Iterable[object]) -> Iterator[object]:
        for value in values:
            if isinstance(value, tuple):
                yield from Call.functions_among(value)
            elif callable(value):
                yield value

    def named(self, value: object) -> str:
        self.constants[name := f"_tw_{len(self.constants)}"] = value
        return name

    def _take(self, name: str, value: Any, path: str) -> Any:
        if callable(value) or value is None:
            self.tests.append(f"{path} is {self.named(value)}")
            self._types.append(self.surroundings.describe(value, name))
            return value
        self.tests.append(f"_tw_type({path}) is {self.named(type(value))}")
        if isinstance(value, str | np.dtype):
            self.tests.append(f"{path} == {self.named(value)}")
            self._types.append(repr(value))
            return value
        if isinstance(value, tuple):
            self.tests.append(f"_tw_len({path}) == {len(value)}")
            self._types.append(f"tuple {len(value)} {getattr(value, '_fields', '')}")
            items = [self._take(f"{name}_{n}", item, f"{path}[{n}]") for n, item in enumerate(value)]
            return tuple.__new__(type(value), items)
        if type(value) in (np.ndarray, np.memmap) and value.dtype.isnative:
            self.tests += [f"{path}.dtype == {self.named(value.dtype)}", f"{path}.ndim == {value.ndim}"]
            self._types.append(f"array {value.dtype.str} {value.ndim}")
            if not self.surroundings.words.isdisjoint(_VIEWS_OR_COPIES):
                self.spacings[path] = spacing(value)
                self.tests.append(f"{self.named(spacing)}({path}) == {self.spacings[path]}")
                self._types.append(str(self.spacings[path]))
        elif isinstance(value, _NUMBERS):
            plain = (
                value.dtype.str if isinstance(value, np.generic) else next(x for x in _NUMBERS if isinstance(value, x))
            )
            self._types.append(str(plain))
        else:
            raise self._refusal(name, value)
        self.leaves.append(Leaf(name, value, path))
        return self.leaves[-1]

    def _refusal(self, name: str, value: object) -> TilewrightError:
        what = f"is a {type(value).__name__}"
        remedy = "Pass NumPy arrays, numbers, and tuples of those. np.asarray makes an array of a list."
        if isinstance(value, np.ndarray) and not value.dtype.isnative:
            what, remedy = "is in another byte order", f"Convert it with .astype({value.dtype.newbyteorder().name!r})."
        code = self.function.__code__
        return TilewrightError(f"parameter {name} {what}", f"{code.co_filename}:{code.co_firstlineno}", remedy, DOCS)

    def sharing(self, written: Collection[int]) -> Sharing | None:
        """Which arrays share memory with one that is written. None if they do not share whole elements of one type."""
        arrays = {n: value for n, value in enumerate(self.values) if isinstance(value, np.ndarray)}
        groups = {n: frozenset([n]) for n in arrays if n in written and _may_overlap_itself(arrays[n])}
        folded = set(groups)
        for a, b in itertools.combinations(arrays, 2):
            if (a in written or b in written) and _share(arrays[a], arrays[b]):
                joined = groups.get(a, frozenset([a])) | groups.get(b, frozenset([b]))
                groups |= dict.fromkeys(joined, joined)
        found = []
        for group in sorted(map(sorted, set(groups.values()))):
            members = [arrays[n] for n in group]
            if not all(x.dtype == members[0].dtype and _is_in_step(x, members[0]) for x in members):
                return None
            is_same = folded.isdisjoint(group) and len({(x.ctypes.data, x.shape, x.strides) for x in members}) == 1
            found.append((tuple(group), is_same))
        return tuple(found)


def _share(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_SHARING_WORK)  # type: ignore[arg-type,call-overload,no-any-return,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _may_overlap_itself(array: np.ndarray[Any, Any]) -> bool:
    reach = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return bool(array.size)
        reach += (extent - 1) * stride
    return False


def _is_in_step(array: np.ndarray[Any, Any], first: np.ndarray[Any, Any]) -> bool:
    distances = array.ctypes.data - first.ctypes.data, *array.strides
    return bool(array.flags.aligned) and all(distance % array.itemsize == 0 for distance in distances)


def guarded(call: Call, run: Callable[..., Any], sharing: Sharing) -> Callable[..., Any]:
    """A function with the original's parameters. It runs the version while types and surroundings are as now."""
    around, tests = call.surroundings, list(call.tests)
    tests += [" is ".join(call.leaves[number].path for number in group) for group, _ in sharing]
    for holder, name, value in around.names:
        absent = f"{name!r} not in {call.named(holder)}"
        tests.append(absent if value is ABSENT else f"{call.named(holder)}.get({name!r}) is {call.named(value)}")
    tests += [f"{call.named(holder)}.{name} is {call.named(value)}" for holder, name, value in around.attributes]
    tests += [f"{call.named(now)} == {call.named(then)}" for now, then in around.lists]
    signature = inspect.signature(call.function)
    bare = [x.replace(default=x.empty, annotation=x.empty) for x in signature.parameters.values()]
    lines = [
        f"def guard{signature.replace(parameters=bare, return_annotation=signature.empty)}:",
        f"    if {' and '.join(tests)}:",
        f"        return _tw_run({', '.join(leaf.path for leaf in call.leaves)})",
        "    return _tw_other",
    ]
    names: dict[str, Any] = {**call.constants, "_tw_type": type, "_tw_len": len, "_tw_run": run, "_tw_other": OTHER}
    exec("\n".join(lines), names)
    guard: FunctionType = names["guard"]
    for name in ("__defaults__", "__kwdefaults__", "__qualname__"):
        setattr(guard, name, getattr(call.function, name))
    return guard
