"""The `CMakeLists.txt` of a generated project, for native builds and for cross builds with a toolchain file."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.codegen.cmake_board import board_flags
from tilewright.codegen.dispatch import dispatch_for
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
    "wasm32": "__wasm__",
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


def compiler_flags(is_exact: bool) -> tuple[str, ...]:
    """Integers wrap, and math functions need not set errno, which lets them be single instructions."""
    contract = f"-ffp-contract={'off' if is_exact else 'fast'}"
    return "-fno-exceptions", "-fno-rtti", "-fwrapv", "-fno-math-errno", "-ftree-vectorize", contract


@dataclass(frozen=True, slots=True)
class Library:
    """What the build of a model's library depends on. All of it is known before the model is read."""

    name: str
    targets: tuple[Target, ...]
    exact: bool
    threaded: bool
    external_weights: bool

    @property
    def flags(self) -> tuple[str, ...]:
        """What the code needs from any compiler, besides the target's instructions."""
        return compiler_flags(self.exact)

    @property
    def layer_units(self) -> dict[str, Target]:
        return dict(zip(dispatch_for(self.targets).units(self.name), self.targets, strict=True))

    @property
    def code_units(self) -> list[str]:
        return list(dict.fromkeys([f"{self.name}.cpp", *self.layer_units]))


def cmake_lists(library: Library, has_weights: bool) -> str:
    name, here = library.name, "${CMAKE_CURRENT_SOURCE_DIR}"
    target, example = cmake_targets(name)
    weights = f"{name}_weights.cpp" if has_weights else ""
    folder = f'  target_compile_definitions({example} PRIVATE "WEIGHTS_FOLDER=\\"{here}\\"")'
    lines = [
        _FIRST_LINE,
        f"project({name} LANGUAGES CXX)",
        "",
        "if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)",
        "  set(CMAKE_BUILD_TYPE Release)",
        "endif()",
        "",
        "# The library is static, or shared with BUILD_SHARED_LIBS.",
        f"add_library({target} {' '.join([*library.code_units, weights]).strip()})",
        f"add_library({name}::{name} ALIAS {target})",
        *_library_rules(library, target, here, "" if library.external_weights else weights),
        *(_digest_check(name) if has_weights and not library.external_weights else []),
        "",
        "set(tw_installs ON)",
        'if(CMAKE_SYSTEM_NAME MATCHES "^Generic" AND NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)',
        "  set(tw_installs OFF)  # Firmware is not installed.",
        "endif()",
        'option(TILEWRIGHT_INSTALL "Install the library and the headers of each generated model." ${tw_installs})',
        "# An application may link libraries of its own to the model's, and a package could not name those.",
        'option(TILEWRIGHT_INSTALL_PACKAGE "Install the package of a model that an application includes." OFF)',
        "if(TILEWRIGHT_INSTALL)",
        *_install_rules(library, target, here, f"{name}-package"),
        f"  set_target_properties({target} PROPERTIES EXPORT_NAME {name})",
        "  if(TILEWRIGHT_INSTALL_PACKAGE OR CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)",
        f"    install(EXPORT {name}-package FILE {name}Config.cmake NAMESPACE {name}::",
        f'      DESTINATION "${{CMAKE_INSTALL_LIBDIR}}/cmake/{name}")',
        "  endif()",
        "endif()",
        "",
        "# An application that includes this folder, and a board without an operating system, get only the library.",
        'if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_SYSTEM_NAME MATCHES "^Generic"',
        f'   AND EXISTS "{here}/main.cpp")',
        f"  add_executable({example} main.cpp)",
        f"  target_link_libraries({example} PRIVATE {target})",
        f"  target_compile_features({example} PRIVATE cxx_std_17)",
        f"  target_compile_definitions({example} PRIVATE _CRT_SECURE_NO_WARNINGS)",
        *([folder] if library.external_weights else []),
        "endif()",
    ]
    return "\n".join(lines) + "\n"


def rules_ahead_of_compiling(library: Library, reads: Iterable[str]) -> str:
    """The script that `tilewright_add_model` includes, for a project that the build will generate in `${tw_folder}`.

    `reads` are the files that the compile depends on. The caller sets the variables that start with `tw_`.
    """
    name, target, folder = library.name, "${tw_library}", "${tw_folder}"
    lines = [
        f"set(tw_reads {_arguments(reads)})",
        f"set(tw_generated {name}.h {' '.join(library.code_units)})",
        f'list(TRANSFORM tw_generated PREPEND "{folder}/")',
        f'add_library({target} ${{tw_type}} ${{tw_generated}} "${{tw_weights}}")',
        *_library_rules(library, target, folder, '"${tw_weights}"'),
        "if(tw_EXPORT)",
        *_install_rules(library, target, folder, "${tw_EXPORT}"),
        "endif()",
    ]
    return "\n".join(lines) + "\n"


def _flag_list(flags: Iterable[str], indent: str = "") -> list[str]:
    return [f"{indent}set(tw_flags {_arguments(flags)})", f'{indent}list(TRANSFORM tw_flags PREPEND "${{tw_driver}}")']


def _library_rules(library: Library, target: str, folder: str, linked_weights: str) -> list[str]:
    """`linked_weights` is the unit that links the weights in, if there is one."""
    name, section = library.name, section_macro(library.name)
    lines = [
        "include(GNUInstallDirs)",
        f"set_target_properties({target} PROPERTIES OUTPUT_NAME {name} WINDOWS_EXPORT_ALL_SYMBOLS ON)",
        f'target_include_directories({target} PUBLIC "$<BUILD_INTERFACE:{folder}>"',
        f'  "$<INSTALL_INTERFACE:${{CMAKE_INSTALL_INCLUDEDIR}}/{name}>")',
        f"target_compile_features({target} PRIVATE cxx_std_17)",
        f"get_target_property(tw_kind {target} TYPE)",
        'if(tw_kind STREQUAL "SHARED_LIBRARY")',
        f"  set_target_properties({target} PROPERTIES CXX_VISIBILITY_PRESET default)",
        "endif()",
        "",
        'set(tw_driver "")',
        "set(tw_optimize -O2)",
        'if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")',
        f'  message(FATAL_ERROR "{name} uses the vector extension of GCC and Clang, which MSVC lacks. "',
        '    "Build with clang-cl (cmake -T ClangCL), whose libraries link with those of MSVC, or with MinGW.")',
        "elseif(MSVC)",
        "  set(tw_driver /clang:)",
        "  set(tw_optimize /O2 /Ob2)",
        f"  target_compile_options({target} PRIVATE -Wno-unused-command-line-argument)  # such as -fno-exceptions",
        "endif()",
        "# Unoptimized, the layers run up to a hundred times slower, so a Debug build optimizes them too.",
        'option(TILEWRIGHT_DEBUG_LAYERS "Leave the layers of generated models unoptimized in a Debug build." OFF)',
        f"target_compile_options({target} PRIVATE",
        '  "$<$<NOT:$<AND:$<CONFIG:Debug>,$<BOOL:${TILEWRIGHT_DEBUG_LAYERS}>>>:${tw_optimize}>")',
        "# The first two undo an application's -ffast-math, in the order that Clang accepts.",
        *_flag_list(["-ffp-contract=off", "-fno-fast-math", "-Wno-psabi", *library.flags]),
        f"target_compile_options({target} PRIVATE ${{tw_flags}})",
        'if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # It spills wide vectors to a stack that is not aligned.',
        f"  target_compile_options({target} PRIVATE -Wa,-muse-unaligned-vector-move)",
        "endif()",
        *_instruction_rules(library, target, folder),
    ]
    if linked_weights:
        lines += [
            "",
            "# With link-time optimization, the linker would look for the weights and not find them.",
            f'set_source_files_properties({linked_weights} PROPERTIES COMPILE_OPTIONS "${{tw_driver}}-fno-lto")',
            f"if({section})",
            f'  set_property(SOURCE {linked_weights} APPEND PROPERTY COMPILE_DEFINITIONS "{section}=${{{section}}}")',
            "endif()",
        ]
    # With plain flags in place of Threads::Threads, an installed package depends on no other.
    threads = [
        "  find_package(Threads REQUIRED)",
        f"  target_link_libraries({target} PUBLIC ${{CMAKE_THREAD_LIBS_INIT}})",
    ]
    return [
        *lines,
        "",
        'if(CMAKE_SYSTEM_NAME MATCHES "^Generic")',
        f"  target_compile_definitions({target} PRIVATE TW_NO_THREAD_POOL)",
        "elseif(UNIX)",
        f"  set_target_properties({target} PROPERTIES POSITION_INDEPENDENT_CODE ON)",
        f"  target_link_libraries({target} PUBLIC -lm)",
        *(threads if library.threaded else []),
        "endif()",
    ]


def _install_rules(library: Library, target: str, folder: str, export: str) -> list[str]:
    """The headers go into a folder of the model's own, since models from different versions may share a prefix."""
    name = library.name
    headers = f"${{CMAKE_INSTALL_INCLUDEDIR}}/{name}"
    weights = f'  install(FILES "{folder}/{name}_weights.bin" DESTINATION "${{CMAKE_INSTALL_DATADIR}}/{name}" OPTIONAL)'
    return [
        f"  install(TARGETS {target} EXPORT {export})",
        f'  install(FILES "{folder}/{name}.h" DESTINATION "{headers}")',
        f'  install(FILES "{folder}/tilewright/context.h" "{folder}/tilewright/weights_file.h"',
        f'    DESTINATION "{headers}/tilewright" OPTIONAL)',
        *([weights] if library.external_weights else []),
    ]


def _digest_check(name: str) -> list[str]:
    """The digest is read from the unit, so that new weights leave `CMakeLists.txt` as it is."""
    stem = f"${{CMAKE_CURRENT_SOURCE_DIR}}/{name}_weights"
    return [
        "",
        "# The weights file must end with the digest that its unit states.",
        f'set_source_files_properties({name}_weights.cpp PROPERTIES OBJECT_DEPENDS "{stem}.bin")',
        f"set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS {name}_weights.bin {name}_weights.cpp)",
        f'file(SIZE "{stem}.bin" tw_size)',
        f'math(EXPR tw_offset "${{tw_size}} - {DIGEST_BYTES}")',
        f'file(READ "{stem}.bin" tw_digest OFFSET ${{tw_offset}} HEX)',
        f'file(STRINGS "{stem}.cpp" tw_stated REGEX "${{tw_size}} bytes, .* digest ${{tw_digest}}")',
        "if(NOT tw_stated)",
        f'  message(FATAL_ERROR "{name}_weights.bin and {name}_weights.cpp are from different compiles. Copy both.")',
        "endif()",
    ]


def _instruction_rules(library: Library, target: str, folder: str) -> list[str]:
    first = library.targets[0].toolchain or Toolchain()
    if first.flash and first.architecture == "arm":
        extra = (
            [f"target_compile_options({target} PRIVATE {_arguments(first.extra_flags)})"] if first.extra_flags else []
        )
        return [*extra, *board_flags(target, _arguments(first.flags), library.targets[0])]
    settings = []
    for unit, toolchain in ((unit, x.toolchain) for unit, x in library.layer_units.items() if x.toolchain):
        if flags := (*toolchain.flags, *toolchain.extra_flags):
            for_unit = f'  set_source_files_properties("{folder}/{unit}" PROPERTIES COMPILE_OPTIONS "${{tw_flags}}")'
            for_all = f"  target_compile_options({target} PRIVATE ${{tw_flags}})"
            settings += [*_flag_list(flags, "  "), for_unit if len(library.targets) > 1 else for_all]
    if not settings or not (macro := _ARCHITECTURE_MACROS.get(first.architecture)):
        return [line.lstrip() for line in settings]
    known = f"TILEWRIGHT_COMPILES_FOR_{first.architecture.upper()}"
    return [
        "",
        "# For another processor, the same source builds as portable code: slower, with the same integer results.",
        "include(CheckCXXSourceCompiles)",
        'set(tw_before "${CMAKE_TRY_COMPILE_TARGET_TYPE}")',
        "set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)",
        f'check_cxx_source_compiles("int target = {macro};" {known})',
        "set(CMAKE_TRY_COMPILE_TARGET_TYPE ${tw_before})",
        f"if({known})",
        *settings,
        "else()",
        f'  message(STATUS "The compiler is not for {first.architecture}, so {target} is portable code.")',
        "endif()",
    ]
