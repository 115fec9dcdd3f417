"""The files that turn a generated project into a whole program: the runner, its platform, and a link script."""

from __future__ import annotations

import functools
from importlib import resources

from tilewright.codegen.project import Project
from tilewright.codegen.weights import WEIGHTS_DOCS
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.target import AddressRange, Toolchain
from tilewright.hardware.units import format_size
from tilewright.toolchain.compilers import DOCS

FOLDER = "tilewright/runner"
LINK_SCRIPT = f"{FOLDER}/link.ld"
WASM = "wasm32"
CODE_ALLOWANCE = 192 << 10
"""The flash that must be left for the code, or else the weights go to the external flash."""
STACK_BYTES = 8 << 10
MEMORY_ALIGNMENT = 128
SCRATCHPAD_ALIGNMENT = 2048
NO_ROOM = "Quantize the model, pass --max-ram if it is RAM that is short, or give your board's sizes in a target file."


@functools.cache
def runtime_file(name: str) -> bytes:
    return (resources.files(__package__) / "runtime" / name).read_bytes()


def platform_units(toolchain: Toolchain, freestanding: bool) -> tuple[str, ...]:
    if not freestanding:
        return ("hosted.cpp",)
    if toolchain.architecture == WASM:
        return ("wasi.cpp", "memory.cpp")
    return ("cortex_m.cpp" if toolchain.flash else "linux.cpp", "memory.cpp")


def runner_files(project: Project, toolchain: Toolchain, freestanding: bool) -> dict[str, bytes]:
    if freestanding and project.interface.external_weights:
        what = "a program without an operating system cannot open a weights file"
        remedy = "Leave out --external-weights, or leave out --emit bin and give the weights in your own firmware."
        raise TilewrightError(what, remedy=remedy, docs=WEIGHTS_DOCS)
    names = ["runner.cpp", "platform.h", *platform_units(toolchain, freestanding)]
    files = {f"{FOLDER}/{name}": runtime_file(name) for name in names}
    files[f"{FOLDER}/runner_model.h"] = _describe_model(project, toolchain).encode()
    if project.has_probes:
        files["tilewright/probe.h"] = runtime_file("probe.h")
    if freestanding and toolchain.flash:
        files[LINK_SCRIPT] = _memory_map(project, toolchain).encode() + runtime_file("cortex_m.ld")
    return files


def _describe_model(project: Project, toolchain: Toolchain) -> str:
    interface, macro = project.interface, project.interface.macro
    inputs = [port.bytes for port in interface.inputs]
    inputs += [4 * len(interface.sizes.dimensions)] if interface.sizes else []
    outputs = [port.bytes for port in interface.outputs] + ([interface.state.bytes] if interface.state else [])
    sizes = [*inputs, *outputs, interface.workspace_bytes]
    names = [*(f"tensor_{number}" for number in range(len(sizes) - 1)), "workspace"]
    arrays = (f"alignas({MEMORY_ALIGNMENT}) char {name}[{max(n, 1)}];" for name, n in zip(names, sizes, strict=True))
    lines = [
        "// The model, as the runner sees it.",
        f'#include "../../{interface.name}.h"',
        *(_weights_names(macro) if interface.external_weights else []),
        "",
        "namespace {",
        "namespace tw_model {",
        "",
        *arrays,
        f"#if {macro}_SCRATCHPAD_BYTES + 0",
        f"alignas({SCRATCHPAD_ALIGNMENT}) char scratchpad[{macro}_SCRATCHPAD_BYTES];",
        "#else",
        "char* const scratchpad = nullptr;",
        "#endif",
        f"void* const memories[] = {{{', '.join(names)}, scratchpad}};",
        f"constexpr size_t sizes[] = {{{', '.join(map(str, sizes))}}};",
        f"constexpr int input_count = {len(inputs)}, output_count = {len(outputs)};",
        f"constexpr bool has_state = {str(bool(interface.state)).lower()};",
        f"constexpr bool has_probes = {str(project.has_probes).lower()};",
        f"constexpr bool is_random = {str(project.is_random).lower()};",
        f"constexpr bool has_own_copies = {str(toolchain.copies is not None).lower()};",
        f"constexpr auto run = ::{interface.name}_run_with;",
        "",
        "}  // namespace tw_model",
        "}  // namespace",
    ]
    return "\n".join(lines) + "\n"


def _weights_names(macro: str) -> list[str]:
    return [f"#define TW_WEIGHTS_FILE {macro}_WEIGHTS_FILE", f'#define TW_WEIGHTS_VARIABLE "{macro}_WEIGHTS"']


def _memory_map(project: Project, toolchain: Toolchain) -> str:
    flash, ram, external = toolchain.flash, toolchain.ram, toolchain.external_flash
    if flash is None or ram is None:
        raise TilewrightError("the target has a flash but no RAM", remedy="Add 'ram' to its toolchain section.")
    interface, weights = project.interface, project.weights_bytes
    regions = {"FLASH": flash, "RAM": ram}
    if external and weights + CODE_ALLOWANCE > flash.size:
        regions["EXTERNAL"] = external
    _check_room("the weights", weights, "flash", regions.get("EXTERNAL", flash))
    tensors = interface.workspace_bytes + sum(port.bytes for port in interface.ports) + interface.state.bytes
    _check_room("the workspace, inputs, outputs and stack", tensors + STACK_BYTES, "RAM", ram)
    listed = "".join(f"  {name} : ORIGIN = {x.origin:#x}, LENGTH = {x.size}\n" for name, x in regions.items())
    home = "EXTERNAL" if "EXTERNAL" in regions else "FLASH"
    return f'MEMORY {{\n{listed}}}\nREGION_ALIAS("WEIGHTS", {home})\ntw_stack_bytes = {STACK_BYTES};\n'


def _check_room(what: str, needed: int, name: str, region: AddressRange) -> None:
    if needed > region.size:
        raise TilewrightError(
            f"{what} take {needed:,} bytes, over the limit of {format_size(region.size)} that the board's {name} sets",
            remedy=NO_ROOM,
            docs=DOCS,
        )
