"""`tw.jit`: a function that compiles itself when it is called.

The first call with some types goes through `Jitted._dispatch`, which finds or builds a version and writes a small
Python function that guards it. Later calls go straight to that guard. Only `building.py` and what it imports need the
compiler, so a process that finds its versions on disk never loads it.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from tilewright.api.jit.calls import OTHER, OVERLAP, Call, Miss, Sharing, guarded
from tilewright.api.jit.settings import Settings
from tilewright.api.jit.surroundings import Surroundings
from tilewright.api.jit.versions import Version, find_version
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.target import Target

P = ParamSpec("P")
R = TypeVar("R")

MOST_GUARDS = 16


@overload
def jit(function: Callable[P, R], /) -> Jitted[P, R]: ...
@overload
def jit(
    *,
    threads: int = 1,
    float_mode: str = "exact",
    schedule: Any = "auto",
    target: str | os.PathLike[str] | Target = "host",
    cxx: str | None = None,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Makes a function over NumPy arrays and numbers run as compiled code. It is called as before.

    It is compiled at its first call with each combination of types, and the result is kept on disk. The options are
    those of `compile`: `threads`, `float_mode`, `schedule`, `target` and `cxx`.
    """
    settings = Settings.checked(options)
    return functools.partial(Jitted, settings=settings) if function is None else Jitted(function, settings)


class Jitted(Generic[P, R]):
    """A function under `jit`. `py_func` is the original."""

    __qualname__: str

    def __init__(self, function: Callable[P, R], settings: Settings) -> None:
        function = getattr(function, "py_func", function)
        if not inspect.isfunction(function):
            what = f"tw.jit is given a {type(function).__name__}, not a function"
            raise TilewrightError(what, remedy="Write @tw.jit above a `def`. It takes no types, and options by name.")
        functools.update_wrapper(self, function)
        self.py_func, self._settings = function, settings
        self._guards: tuple[Callable[..., Any], ...] = ()
        self._versions: dict[tuple[str, int], Version] = {}
        self._surroundings: Surroundings | None = None
        self._lock = threading.RLock()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        for guard in self._guards:
            if type(result := guard(*args, **kwargs)) is not Miss:
                return result  # type: ignore[no-any-return]
        return self._dispatch(args, kwargs)  # type: ignore[no-any-return]

    @property
    def sources(self) -> list[str]:
        """The C++ of each version that this process has used."""
        return [version.source for version in self._versions.values()]

    def _dispatch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        bound = inspect.signature(self.py_func).bind(*args, **kwargs)
        bound.apply_defaults()
        with self._lock:
            roots = [self.py_func, *Call.functions_among(bound.arguments.values())]
            if self._surroundings is None or not self._surroundings.is_current(roots):
                if self._surroundings and not self._surroundings.is_current():
                    self._guards = ()
                self._surroundings = Surroundings(roots)
            call = Call(self.py_func, bound.arguments, self._surroundings)
        sharing: Sharing | None = ()
        version, result = self._run(call, (), is_checked=False)
        if result is OVERLAP:
            if (sharing := call.sharing(version.written)) is None:
                return self.py_func(*args, **kwargs)
            version, result = self._run(call, sharing, is_checked=True)
            if not sharing or not all(is_same and len({id(call.values[n]) for n in x}) == 1 for x, is_same in sharing):
                return result  # Only one array that is passed twice can be recognized by a guard.
        if version.is_kept:
            self._guards = (guarded(call, version.run, sharing or ()), *self._guards[: MOST_GUARDS - 1])
        return result

    def _run(self, call: Call, sharing: Sharing, is_checked: bool) -> tuple[Version, Any]:
        """The first version that accepts the call's sizes, and what it gives."""
        candidates = self._candidates(call, sharing)
        while (result := (version := next(candidates)).run(*call.values, is_checked=is_checked)) is OTHER:
            pass
        return version, result

    def _candidates(self, call: Call, sharing: Sharing) -> Iterator[Version]:
        """The versions for these types, each of which accepts some sizes. A new one accepts those of the call."""
        key = f"{call.key} {sharing}"
        for number in itertools.count():
            with self._lock:
                if (version := self._versions.get((key, number))) is None:
                    version, is_new = find_version(call, sharing, number, self._settings)
                    self._versions |= {(key, number): version} if version.is_kept else {}
                else:
                    is_new = False
            yield version
            assert not is_new, "a version refuses the call that it was built for"

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<tw.jit {self.__qualname__}>"
