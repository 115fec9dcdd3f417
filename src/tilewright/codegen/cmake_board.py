"""The lines of `CMakeLists.txt` for a microcontroller, where the firmware chooses the processor and the float ABI."""

from __future__ import annotations

from tilewright.hardware.instructions import offered
from tilewright.hardware.target import Target


def board_flags(library: str, flags: str, target: Target) -> list[str]:
    """The target's `flags` are used only if the firmware names no processor for the library.

    The firmware may name one in its toolchain file, for a folder, or through a library that it links later. The last
    is known only when the build files are written, so a generator expression makes that test.
    """
    needed = next((x.macro for x in offered(target.vector.instructions, "dot") if x.macro), "")
    check = [
        "  # A file that includes the header for a processor without these instructions then fails to build.",
        f'  target_compile_definitions({library} INTERFACE "$<${{tw_alone}}:TW_LIBRARY_USES={needed}>")',
    ]
    return [
        "",
        "# The firmware chooses the processor and the float ABI. The source builds for any Cortex-M, with portable",
        "# code in place of instructions that it lacks. The target's flags apply only if no processor is named.",
        "include(CheckCXXSourceCompiles)",
        "set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)",
        'check_cxx_source_compiles("int target = __arm__;" TILEWRIGHT_COMPILES_FOR_ARM)',
        "check_cxx_source_compiles(\"int m[__ARM_ARCH_PROFILE == 'M' ? 1 : -1];\" TILEWRIGHT_COMPILES_FOR_CORTEX_M)",
        "unset(CMAKE_TRY_COMPILE_TARGET_TYPE)",
        "get_directory_property(tw_options COMPILE_OPTIONS)",
        "if(NOT TILEWRIGHT_COMPILES_FOR_ARM)",
        f'  message(STATUS "The compiler is not for arm, so {library} is portable code.")',
        'elseif(CMAKE_SYSTEM_NAME MATCHES "^Generic" AND NOT TILEWRIGHT_COMPILES_FOR_CORTEX_M',
        '       AND NOT "${CMAKE_CXX_FLAGS} ${tw_options}" MATCHES "-m(cpu|arch)=")',
        f'  set(tw_alone "$<NOT:$<BOOL:$<TARGET_PROPERTY:{library},LINK_LIBRARIES>>>")',
        f"  foreach(tw_flag {flags})",
        f'    target_compile_options({library} PRIVATE "$<${{tw_alone}}:${{tw_flag}}>")',
        "  endforeach()",
        f"  target_compile_definitions({library} PRIVATE TW_FOR_CORTEX_M)",
        *(check if needed else []),
        "endif()",
    ]
