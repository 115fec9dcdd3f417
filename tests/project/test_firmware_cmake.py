"""A firmware project chooses the processor, the float ABI and the place of the weights."""

import subprocess

import pytest

import tilewright as tw
from benchmarks.devices import convolution

pytestmark = pytest.mark.tools

M0 = "-mthumb -mcpu=cortex-m0plus"
M4_SOFT = "-mthumb -mcpu=cortex-m4 -mfloat-abi=soft"
M33 = "-mthumb -mcpu=cortex-m33 -mfloat-abi=hard"
MAIN = """#include "net.h"
static signed char in[NET_INPUT_0_BYTES], out[NET_OUTPUT_0_BYTES];
static net::Workspace workspace;
extern "C" int _start() { return net::run(in, out, &workspace); }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    tw.compile(convolution(16, 4), "cortex-m55", name="net").save(folder := tmp_path_factory.mktemp("net"))
    return folder


def firmware(folder, library, flags="", before="", after=""):
    """Builds a program around the library, and gives the build's result."""
    (folder / "main.cpp").write_text(MAIN)
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.16)\nproject(firmware CXX)\n{before}\n"
        f'add_subdirectory("{library}" net)\nadd_executable(firmware main.cpp)\n'
        f"target_link_libraries(firmware PRIVATE net -nostdlib c gcc)\n{after}\n"
    )
    settings = {
        "SYSTEM_NAME": "Generic",
        "CXX_COMPILER": "arm-none-eabi-g++",
        "CXX_COMPILER_WORKS": "ON",
        "CXX_FLAGS": f"{flags} -fno-exceptions",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
    }
    configure = ["cmake", "-S", folder, "-B", folder / "build", *(f"-DCMAKE_{k}={v}" for k, v in settings.items())]
    subprocess.run(configure, check=True, capture_output=True)
    return subprocess.run(["cmake", "--build", folder / "build"], capture_output=True, text=True, check=False)


def through_a_library(flags):
    return f"""add_library(board INTERFACE)
target_compile_options(board INTERFACE {flags})
target_link_options(board INTERFACE {flags})
target_link_libraries(net PUBLIC board)"""


@pytest.mark.parametrize(
    "choice",
    [
        {"flags": M0},
        {"before": f"add_compile_options({M4_SOFT})\nadd_link_options({M4_SOFT})"},
        {"after": through_a_library(M33)},
    ],
    ids=["toolchain file", "folder", "library"],
)
def test_the_library_is_built_for_the_firmwares_processor(tmp_path, library, choice):
    result = firmware(tmp_path, library, **choice)
    assert result.returncode == 0, result.stderr
    attributes = subprocess.check_output(["arm-none-eabi-readelf", "-A", tmp_path / "build" / "firmware"], text=True)
    assert "Microcontroller" in attributes and "MVE" not in attributes and "v8.1" not in attributes


def test_a_processor_that_only_the_program_names_must_have_the_librarys_instructions(tmp_path, library):
    result = firmware(tmp_path, library, after=f"target_compile_options(firmware PRIVATE {M33})")
    assert result.returncode and "a processor without its instructions" in result.stderr


def test_the_weights_go_in_the_section_that_the_firmware_names(tmp_path, library):
    result = firmware(tmp_path, library, "-mcpu=cortex-m55 -mfloat-abi=hard", "set(NET_WEIGHTS_SECTION .qspi)")
    assert result.returncode == 0, result.stderr
    sections = subprocess.check_output(["arm-none-eabi-objdump", "-h", tmp_path / "build" / "firmware"], text=True)
    size = next(line.split()[2] for line in sections.splitlines() if ".qspi" in line)
    assert int(size, 16) == (library / "net_weights.bin").stat().st_size
