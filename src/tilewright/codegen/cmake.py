"""The `CMakeLists.txt` of a generated project, for native builds and for cross builds with a toolchain file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tilewright.hardware.target import Target, Toolchain

# CMake keeps a few target names for itself.
_TAKEN_TARGETS = ("all", "clean", "help", "install", "package", "test")

_ARCHITECTURE_MACROS = {
    "x86_64": "__x86_64__",
    "aarch64": "__aarch64__",
    "arm": "__arm__",
    "riscv64": "__riscv",
    "hexagon": "__hexagon__",
}


def _argument(text: str) -> str:
    return text if re.fullmatch(r"[\w=+.,/-]+", text) else '"' + re.sub(r'([\\"$;])', r"\\\1", text) + '"'


def _arguments(texts: Iterable[str]) -> str:
    return " ".join(map(_argument, texts))


def cmake_lists(name: str, units: Sequence[str], flags: Sequence[str], target: Target, threaded: bool) -> str:
    library = f"{name}_library" if name in _TAKEN_TARGETS else name
    lines = [
        "cmake_minimum_required(VERSION 3.16)",
        f"project({name} LANGUAGES CXX)",
        "",
        "if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)",
        "  set(CMAKE_BUILD_TYPE Release)",
        "endif()",
        "",
        f"add_library({library} STATIC {' '.join(units)})",
        f"set_target_properties({library} PROPERTIES OUTPUT_NAME {name})",
        f'target_include_directories({library} PUBLIC "${{CMAKE_CURRENT_SOURCE_DIR}}")',
        f"target_compile_features({library} PRIVATE cxx_std_17)",
        "# Unoptimized, the layers run up to a hundred times slower, so only a Debug build leaves them so.",
        f"target_compile_options({library} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O2> -Wno-psabi",
        "  -ffp-contract=off -fno-fast-math  # undoes an application's -ffast-math, in the order that Clang accepts",
        f"  {_arguments(flags)})",
    ]
    if len(units) > 1:
        weights = f'"${{CMAKE_CURRENT_SOURCE_DIR}}/{name}_weights.bin"'
        lines.append("# With link-time optimization, the linker would look for the weights and not find them.")
        lines.append(f"set_source_files_properties({units[1]} PROPERTIES COMPILE_OPTIONS -fno-lto")
        lines.append(f"  OBJECT_DEPENDS {weights})")
    lines += _instruction_flags(library, target.toolchain or Toolchain())
    threads = ["  find_package(Threads REQUIRED)", f"  target_link_libraries({library} PUBLIC Threads::Threads)"]
    lines += [
        "",
        "# A board without an operating system gets only the library.",
        'if(CMAKE_SYSTEM_NAME MATCHES "^Generic")',
        f"  target_compile_definitions({library} PRIVATE TW_NO_THREAD_POOL)",
        "else()",
        f"  set_target_properties({library} PROPERTIES POSITION_INDEPENDENT_CODE ON)",
        "  if(UNIX)",
        f"    target_link_libraries({library} PUBLIC m)",
        "  endif()",
        *threads * threaded,
        f"  add_executable({name}_example main.cpp)",
        f"  target_link_libraries({name}_example PRIVATE {library})",
        "endif()",
    ]
    return "\n".join(lines) + "\n"


def _instruction_flags(library: str, toolchain: Toolchain) -> list[str]:
    if not (flags := (*toolchain.flags, *toolchain.extra_flags)):
        return []
    setting = f"target_compile_options({library} PRIVATE {_arguments(flags)})"
    if not (macro := _ARCHITECTURE_MACROS.get(toolchain.architecture)):
        return [setting]
    known = f"TILEWRIGHT_COMPILES_FOR_{toolchain.architecture.upper()}"
    return [
        "",
        "# For another processor, the same source builds as portable code: slower, with the same integer results.",
        "include(CheckCXXSourceCompiles)",
        "set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)",
        f'check_cxx_source_compiles("int target = {macro};" {known})',
        "unset(CMAKE_TRY_COMPILE_TARGET_TYPE)",
        f"if({known})",
        f"  {setting}",
        "else()",
        f'  message(STATUS "The compiler is not for {toolchain.architecture}, so {library} is portable code.")',
        "endif()",
    ]
