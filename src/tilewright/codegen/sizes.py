"""What a model with run-time sizes adds to its header and its entry points."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.spelling import RESERVED, comment, comment_text, cpp_name, index_text, wrap_line
from tilewright.core.affine import Affine, affine
from tilewright.core.dtypes import Shape
from tilewright.core.names import Namer
from tilewright.core.sizes import Condition, Derived, Dimension, Size
from tilewright.lower.size_classes import SizeClass

OWN_NAMES = ("sizes", "Sizes", "plan", "plans", "plan_for", "WorkspacePlan")
"""What the code of a model with run-time sizes declares."""


def size_text(symbol: str, name: Callable[[str], str], library: str = "tw::") -> str:
    """A product or a quotient of sizes is written out wherever it is used. `name` gives that of a dimension."""
    if not isinstance(symbol, Derived):
        return name(symbol)
    parts = [index_text(part, {}, lambda x: size_text(x, name, library), {}, library) for part in symbol.parts]
    parts = [part if part.replace(".", "").isidentifier() else f"({part})" for part in parts]
    return f"({parts[0]} / {library}max({parts[1]}, 1))" if symbol.is_quotient else f"({' * '.join(parts)})"


@dataclass(frozen=True)
class Sizing:
    """The sizes that the caller gives. It is false for a model that has none."""

    dimensions: tuple[Dimension, ...] = ()
    conditions: tuple[tuple[Condition, str], ...] = ()
    """What they must meet besides their ranges, each with its reason."""
    classes: tuple[SizeClass, ...] = ()
    """The plans of the workspace, of which a run takes the first that holds its sizes."""

    def __bool__(self) -> bool:
        return bool(self.dimensions)

    @property
    def required(self) -> list[Condition]:
        return [condition for condition, _ in self.conditions]

    @functools.cached_property
    def fields(self) -> dict[str, str]:
        namer = Namer(RESERVED)
        return {dimension: namer(cpp_name(dimension.label, "size")) for dimension in self.dimensions}

    def text(self, value: Affine | int, library: str = "tw::") -> str:
        """In terms of a variable `sizes`."""

        def symbol(name: str) -> str:
            return size_text(name, lambda x: f"sizes.{self.fields[x]}", library)

        return index_text(affine(value), {}, symbol, {}, library)

    def product(self, factor: int, shape: Shape) -> str:
        sizes = [extent for extent in shape if isinstance(extent, Size)]
        for extent in shape:
            factor *= 1 if isinstance(extent, Size) else extent
        return " * ".join([f"size_t{{{factor}}}", *(f"size_t({self.text(extent)})" for extent in sizes)])

    def class_of(self, sizes: Mapping[str, int]) -> SizeClass:
        return next(x for x in self.classes if all(sizes[name] <= most for name, most in x.limits.items()))

    @functools.cached_property
    def _slots(self) -> dict[str, int]:
        return {name: slot for slot, name in enumerate(self.classes[0].offsets)} if len(self.classes) > 1 else {}

    def offset(self, buffer: str, at_largest: int | None) -> str:
        return f"plan.offsets[{self._slots[buffer]}]" if self._slots else str(at_largest)

    def plans(self, mark: str = "") -> list[str]:
        """The table of workspaces, and the function that picks one. `mark` is that of a public function."""
        if not self._slots:
            return []
        lines = [
            "// Smaller sizes need a smaller workspace. Each plan has its size, and where each tensor starts in it.",
            f"struct WorkspacePlan {{ size_t bytes, offsets[{len(self._slots)}]; }};",
            "constexpr WorkspacePlan plans[] = {",
        ]
        for plan in self.classes:
            lines += wrap_line(f"  {{{plan.bytes}, {{{', '.join(map(str, plan.offsets.values()))}}}}},")
        lines += ["};", "", f"{mark}const WorkspacePlan& plan_for(const Sizes& sizes) {{"]
        for number, plan in enumerate(self.classes[:-1]):
            lines += wrap_line(f"  if ({self._holds(plan)}) return plans[{number}];")
        return [*lines, f"  return plans[{len(self.classes) - 1}];", "}", ""]

    def _holds(self, plan: SizeClass) -> str:
        return " && ".join(f"sizes.{self.fields[name]} <= {most}" for name, most in plan.limits.items())

    def opening(self, name: str) -> list[str]:
        lines = [f"  if (const int status = {name}_check_sizes(&sizes)) return status;"] if self else []
        return [*lines, "  const WorkspacePlan& plan = plan_for(sizes);"] if self._slots else lines

    def declarations(self, name: str, position: int, outputs: Sequence[Shape]) -> list[str]:
        if not self:
            return []
        return [
            f"/* The sizes of one run. A pointer to them follows the model's own inputs, as inputs[{position}].",
            " * The macros of this header are for the largest sizes. */",
            f"typedef struct {name}_sizes {{",
            *(f"  int32_t {self.fields[x]}; /* {x.low} to {x.high} */" for x in self.dimensions),
            f"}} {name}_sizes;",
            *(f"#define {name.upper()}_OUTPUT_{number}_RANK {len(shape)}" for number, shape in enumerate(outputs)),
            "",
        ]

    def _signatures(self, name: str) -> tuple[str, str, str]:
        return (
            f"int {name}_check_sizes(const {name}_sizes* given)",
            f"size_t {name}_workspace_bytes(const {name}_sizes* given)",
            f"int {name}_output_shape(const {name}_sizes* given, int output, int32_t* shape)",
        )

    def prototypes(self, name: str) -> list[str]:
        if not self:
            return []
        check, workspace, shape = self._signatures(name)
        needs = [f" *   {comment_text(str(condition))}" for condition, _ in self.conditions]
        return [
            f"/* Returns TW_OK, or TW_BAD_SIZE unless each size is in its range{' and' if needs else '. */'}",
            *needs,
            *[" */"] * bool(needs),
            f"{check};",
            "/* The part of the workspace that a run with these sizes needs, or 0 if they are refused. */",
            f"{workspace};",
            "/* Writes the extents of output number `output`, one for each of its axes, and returns a status. */",
            f"{shape};",
            "",
        ]

    def functions(self, name: str, namespace: str, outputs: Sequence[Shape], mark: str = "") -> list[str]:
        if not self:
            return []
        check, workspace, shape = (mark + signature for signature in self._signatures(name))
        text = functools.partial(self.text, library="tw::plain::" if mark else "tw::")
        alias = f"  [[maybe_unused]] const {name}_sizes& sizes = *given;"
        lines = ["", f"{check} {{", "  if (!given) return TW_BAD_ARGUMENT;", alias]
        lines += [
            f"  if ({self.text(affine(x))} < {x.low} || {self.text(affine(x))} > {x.high}) return TW_BAD_SIZE;"
            for x in self.dimensions
        ]
        for condition, reason in self.conditions:
            test = f" {'!=' if condition.is_equality else '<'} ".join(map(text, condition.sides()))
            lines += [*comment(f"Or else {reason}.", "  "), *wrap_line(f"  if ({test}) return TW_BAD_SIZE;")]
        lines += ["  return TW_OK;", "}", "", f"{workspace} {{", f"  if ({name}_check_sizes(given)) return 0;", alias]
        for plan in () if self._slots else self.classes[:-1]:  # The plans themselves are with each target's layers.
            lines += wrap_line(f"  if ({self._holds(plan)}) return {plan.bytes};")
        needed = f"::{namespace}::plan_for(sizes).bytes" if self._slots else f"{name.upper()}_WORKSPACE_BYTES"
        lines += [f"  return {needed};", "}", "", f"{shape} {{"]
        lines += [f"  if (const int status = {name}_check_sizes(given)) return status;", alias]
        lines += [f"  if (!shape || output < 0 || output >= {len(outputs)}) return TW_BAD_ARGUMENT;"]
        for number, extents in enumerate(outputs):
            stores = " ".join(f"shape[{axis}] = {text(extent)};" for axis, extent in enumerate(extents))
            lines += wrap_line(f"  if (output == {number}) {{ {stores} }}") if extents else []
        return [*lines, "  return TW_OK;", "}"]
