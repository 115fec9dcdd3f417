"""The code that asks the processor what it has, and calls the layers of the best target that it can run.

Each target's layers are compiled with its own instructions, behind two functions in a namespace of its own:

    namespace for_x86_64_v3 { bool runs_here(); int run(...); }

Every public function is marked `TW_ANY_PROCESSOR`, so it is safe to call whatever the answer is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.spelling import string_literal, wrap_line
from tilewright.core.names import Namer, identifier
from tilewright.hardware.families import CHECKED_ARCHITECTURES
from tilewright.hardware.target import Target


@dataclass(frozen=True)
class Dispatch:
    """It is false for a target whose processor cannot be asked, where `run` is itself the list of layers."""

    targets: tuple[str, ...] = ()
    """The names, with the best first."""
    own: int = 0
    """The position of the target whose layers are being printed."""

    def __bool__(self) -> bool:
        return bool(self.targets)

    @property
    def is_several(self) -> bool:
        return len(self.targets) > 1

    @property
    def mark(self) -> str:
        """What the definition of a public function starts with."""
        return "TW_ANY_PROCESSOR " if self else ""

    @functools.cached_property
    def words(self) -> list[str]:
        """For each target, the word in the names of its namespace and its files."""
        namer = Namer(["main"])
        return [namer(identifier(name, "target").lower()) for name in self.targets]

    def units(self, name: str) -> list[str]:
        """The files with each target's layers."""
        return [f"{name}.{word.replace('_', '-')}.cpp" for word in self.words] if self.is_several else [f"{name}.cpp"]

    def around(self, entry: Sequence[str]) -> list[str]:
        """`entry` is the function that lists the layers."""
        if not self:
            return list(entry)
        space, test = f"for_{self.words[self.own]}", "TW_ANY_PROCESSOR bool runs_here() { return tw::runs_here(); }"
        return [f"namespace {space} {{", "", test, "", *entry, "", f"}}  // namespace {space}"]

    def chooser(self, signature: str, arguments: str) -> list[str]:
        """The public `run` that takes a context."""
        if not self:
            return []
        lines = []
        for word in self.words if self.is_several else ():
            lines += [f"namespace for_{word} {{", "bool runs_here();", *wrap_line(f"{signature};"), "}", ""]
        lines += wrap_line(f"{self.mark}{signature} {{")
        for word in self.words:
            lines += wrap_line(f"  if (for_{word}::runs_here()) return for_{word}::run({arguments});")
        return [*lines, "  return TW_WRONG_PROCESSOR;", "}", ""]

    def prototypes(self, name: str) -> list[str]:
        about = "/* The name of the target whose code runs on this processor. Null means that runs are refused. */"
        return [about, f"const char* {name}_target(void);", ""] if self else []

    def functions(self, name: str, namespace: str) -> list[str]:
        tests = (
            f"  if (::{namespace}::for_{word}::runs_here()) return {string_literal(target)};"
            for word, target in zip(self.words, self.targets, strict=True)
        )
        return ["", f"{self.mark}const char* {name}_target(void) {{", *tests, "  return nullptr;", "}"] if self else []


def dispatch_for(targets: Sequence[Target]) -> Dispatch:
    is_checked = any(x.toolchain and x.toolchain.architecture in CHECKED_ARCHITECTURES for x in targets)
    return Dispatch(tuple(x.name for x in targets) if is_checked else ())
