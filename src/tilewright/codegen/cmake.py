"""The `CMakeLists.txt` of a generated project, for native builds and for cross builds with a toolchain file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tilewright.codegen.cmake_board import board_flags
from tilewright.codegen.weights import DIGEST_BYTES, section_macro
from tilewright.hardware.target import Target, Toolchain

# The targets that CMake makes itself, and the words that `target_link_libraries` reads as keywords.
_TAKEN_TARGETS = """
all clean depend edit_cache help install list_install_components package package_source preinstall rebuild_cache test
ALL_BUILD CMakeFiles INSTALL Makefile PACKAGE RUN_TESTS ZERO_CHECK INTERFACE PRIVATE PUBLIC debug general optimized
"""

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


_FIRST_LINE = "cmake_minimum_required(VERSION 3.16)"


def cmake_targets(name: str) -> tuple[str, str]:
    """The targets of a model's library and of its example."""
    return f"{name}_library" if name in _TAKEN_TARGETS.split() else name, f"{name}_example"


def shared_cmake_lists(scripts: Iterable[str]) -> str:
    """The `CMakeLists.txt` of a folder with several models, each of which has its own script."""
    includes = (f'include("${{CMAKE_CURRENT_SOURCE_DIR}}/{script}")' for script in scripts)
    return "\n".join([_FIRST_LINE, "project(models LANGUAGES CXX)", "", *includes]) + "\n"


def cmake_lists(
    name: str, units: Sequence[str], flags: Sequence[str], target: Target, threaded: bool, external_weights: bool
) -> str:
    library, example = cmake_targets(name)
    folder = f'    target_compile_definitions({example} PRIVATE "WEIGHTS_FOLDER=\\"${{CMAKE_CURRENT_SOURCE_DIR}}\\"")'
    lines = [
        _FIRST_LINE,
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
    if len(units) > 1 and not external_weights:
        lines += _weights_rules(name)
    toolchain = target.toolchain or Toolchain()
    if toolchain.flash and toolchain.architecture == "arm":
        if toolchain.extra_flags:
            lines.append(f"target_compile_options({library} PRIVATE {_arguments(toolchain.extra_flags)})")
        lines += board_flags(library, _arguments(toolchain.flags), target)
    else:
        lines += _instruction_flags(library, toolchain)
    threads = ["  find_package(Threads REQUIRED)", f"  target_link_libraries({library} PUBLIC Threads::Threads)"]
    lines += [
        "",
        "# A board without an operating system gets only the library.",
        'if(CMAKE_SYSTEM_NAME MATCHES "^Generic")',
        f"  target_compile_definitions({library} PRIVATE TW_NO_THREAD_POOL)",
        "else()",
        f"  set_target_properties({library} PROPERTIES POSITION_INDEPENDENT_CODE ON)",
        "  if(UNIX)",
        f"    target_link_libraries({library} PUBLIC -lm)",
        "  endif()",
        *(threads if threaded else []),
        '  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/main.cpp")',
        f"    add_executable({example} main.cpp)",
        f"    target_link_libraries({example} PRIVATE {library})",
        *([folder] if external_weights else []),
        "  endif()",
        "endif()",
    ]
    return "\n".join(lines) + "\n"


def _weights_rules(name: str) -> list[str]:
    """The digest is read from the unit, so that new weights leave `CMakeLists.txt` as it is."""
    stem, section = f"${{CMAKE_CURRENT_SOURCE_DIR}}/{name}_weights", section_macro(name)
    return [
        "",
        "# With link-time optimization, the linker would look for the weights and not find them.",
        f"set_source_files_properties({name}_weights.cpp PROPERTIES COMPILE_OPTIONS -fno-lto",
        f'  OBJECT_DEPENDS "{stem}.bin")',
        f"if({section})",
        f'  set_property(SOURCE {name}_weights.cpp APPEND PROPERTY COMPILE_DEFINITIONS "{section}=${{{section}}}")',
        "endif()",
        "",
        "# The weights file must end with the digest that its unit states.",
        f"set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS {name}_weights.bin {name}_weights.cpp)",
        f'file(SIZE "{stem}.bin" tw_size)',
        f'math(EXPR tw_offset "${{tw_size}} - {DIGEST_BYTES}")',
        f'file(READ "{stem}.bin" tw_digest OFFSET ${{tw_offset}} HEX)',
        f'file(STRINGS "{stem}.cpp" tw_stated REGEX "${{tw_size}} bytes, .* digest ${{tw_digest}}")',
        "if(NOT tw_stated)",
        f'  message(FATAL_ERROR "{name}_weights.bin and {name}_weights.cpp are from different compiles. Copy both.")',
        "endif()",
    ]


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
