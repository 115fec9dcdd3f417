"""What shipping costs: a library for several targets, a Debug build, and WebAssembly with and without SIMD."""

import argparse
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks import application, peers
from benchmarks.agreement import relative_error, tolerance
from benchmarks.models import Model, select
from benchmarks.models.catalogue import add_selection
from benchmarks.table import milliseconds, print_heading, print_row
from tilewright.hardware.load import load_target

ROOT = Path(__file__).parents[1]
FAMILY, PROCESSORS = {
    "x86_64": ("x86-64-any", {"SSE2": "Opteron_G1", "Haswell": "Haswell"}),
    "aarch64": ("aarch64-any", {"Cortex-A53": "cortex-a53", "Cortex-A76": "cortex-a76"}),
}[platform.machine()]


def fastest(sides: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """The least time that each side reports. They take turns, so that a slow spell falls on them all."""
    return [min(times) for times in zip(*([side() for side in sides] for _ in range(rounds)), strict=True)]


def checked(model: Model, outputs: list, expected: list) -> float:
    if (error := relative_error(outputs, expected)) > tolerance(model.quantized):
        raise RuntimeError(f"{model.name} differs from ONNX Runtime by {error:.1e} of the largest output")
    return error


def targets(model: Model, folder: Path, options: argparse.Namespace) -> list[str]:
    """The single build is for the target that the library picks on this machine."""
    inputs = model.inputs()
    expected = peers.reference(model.path(), model.with_consts(inputs))

    def program(compiled: tw.CompiledModel, name: str) -> Path:
        compiled.save(folder / name)
        library = application.build_library(folder / name, "net", folder / name / "build", options.cxx)
        return application.link_caller(folder / name, "net", library, options.cxx)

    def timed(path: Path) -> float:
        outcome = application.call(path, inputs.values(), expected, options.calls)
        checked(model, outcome.outputs, expected)
        return min(outcome.call_seconds)

    several = tw.compile(model.path(), FAMILY, inputs, dict(model.consts), name="net")
    target = several.running.options.target
    single = tw.compile(model.path(), target, inputs, dict(model.consts), name="net")
    programs = [program(several, "several"), program(single, "single")]
    sizes = [path.stat().st_size for path in programs]
    times = fastest([partial(timed, path) for path in programs], options.rounds)
    cells = [target.name, *(f"{size:,}" for size in sizes), f"{sizes[0] / sizes[1]:.3f}"]
    cells += [*map(milliseconds, times), f"{times[0] / times[1]:.3f}"]
    for cpu in PROCESSORS.values() if options.emulate else ():
        emulator = [f"qemu-{platform.machine()}", "-cpu", cpu]
        outcome = application.call(programs[0], inputs.values(), expected, 1, emulator)
        cells.append(f"{checked(model, outcome.outputs, expected):.1e}")
    return cells


def wasm(model: Model, folder: Path, options: argparse.Namespace) -> list[str]:
    """Without SIMD, the layers are scheduled for scalar registers too."""
    inputs, simd = model.inputs(), load_target("wasm32")
    expected = peers.reference(model.path(), model.with_consts(inputs))
    scalar = replace(
        simd,
        vector=replace(simd.vector, bytes=0, instructions=frozenset()),
        toolchain=replace(simd.toolchain, cpu="generic", flags=()),
    )
    builds = [tw.compile(model.path(), x, inputs, dict(model.consts)) for x in (simd, scalar)]
    errors = [checked(model, list(x.run(inputs).values()), expected) for x in builds]
    sides = [lambda x=x: x.profile(inputs, 0.1)["fastest_seconds"] for x in builds]
    times = fastest(sides, max(1, options.rounds // 3))
    return [f"{errors[0]:.1e}", *map(milliseconds, times), f"{times[1] / times[0]:.2f}"]


def debug(folder: Path, options: argparse.Namespace) -> list[str]:
    package = [
        f"-DTilewright_DIR={Path(tw.__file__).with_name('cmake')}",
        f"-DTILEWRIGHT_COMMAND={sys.executable};-m;tilewright",
    ]
    for kind in ("Debug", "Release"):
        settings = [f"-DCMAKE_BUILD_TYPE={kind}", f"-DCMAKE_CXX_COMPILER={options.cxx}", *package]
        application.execute("cmake", "-S", ROOT / "examples/two_models", "-B", folder / kind, *settings)
        application.execute("cmake", "--build", folder / kind)

    def timed(kind: str) -> float:
        return float(application.execute(folder / kind / "read_digit", 10_000).split()[-2])

    times = fastest([partial(timed, kind) for kind in ("Debug", "Release")], options.rounds)
    return [*map(milliseconds, times), f"{times[0] / times[1]:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipping", description=__doc__)
    parser.add_argument("what", choices=["targets", "debug", "wasm"])
    add_selection(parser, default="minilm")
    parser.add_argument("--cxx", choices=list(application.C_COMPILERS), default="g++")
    parser.add_argument("--rounds", type=int, default=6, help="turns for each side (default: 6)")
    parser.add_argument("--calls", type=int, default=8, help="runs in each turn of `targets` (default: 8)")
    parser.add_argument("--emulate", action="store_true", help="also check the library under QEMU, which takes minutes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.what == "debug":
            print_heading(f"Built with {options.cxx}", ["Debug ms", "Release ms", "Ratio"])
            return print_row("two_models", debug(Path(name), options))
        if options.what == "targets":
            columns = ["Picks", "Bytes", "Single bytes", "Ratio", "ms", "Single ms", "Ratio"]
            errors = [f"{name} error" for name in PROCESSORS] if options.emulate else []
            print_heading(f"{FAMILY}, built with {options.cxx}", columns + errors)
        else:
            print_heading("WebAssembly under Wasmtime", ["Error", "SIMD ms", "Scalar ms", "Speed-up"])
        for model in select(options.models):
            folder = Path(name, model.name)
            print_row(model.name, (targets if options.what == "targets" else wasm)(model, folder, options))
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
