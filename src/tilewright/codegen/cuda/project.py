"""The files of a generated project for a GPU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.codegen.cmake import cmake_targets
from tilewright.codegen.cuda.interface import control_bytes, print_cuda_header
from tilewright.codegen.cuda.kernels import OWN_NAMES, check_routines
from tilewright.codegen.cuda.source import control_words, print_cuda, waits_for_device
from tilewright.codegen.interface import WORKSPACE_ALIGN, Interface
from tilewright.codegen.project import Project, library_headers
from tilewright.codegen.source import FIRST_CHECK_STATUS
from tilewright.codegen.spelling import comment, cpp_type
from tilewright.codegen.weights import WeightsFile
from tilewright.core.contents import Contents
from tilewright.core.names import Namer
from tilewright.core.sizes import is_fixed
from tilewright.hardware.target import Target
from tilewright.tree.launches.forms import host_inputs
from tilewright.tree.nodes import Program


def cuda_interface(interface: Interface, program: Program) -> Interface:
    """With the control words at the end of the workspace, and with no port named like a variable of the entry."""
    for function in program.functions:
        check_routines(function)
    size = interface.workspace_bytes
    if control := control_bytes(control_words(program)):
        size = -(-size // WORKSPACE_ALIGN) * WORKSPACE_ALIGN + control
    namer = Namer([*OWN_NAMES, *(port.symbol for port in interface.ports)])
    inputs, outputs = (
        tuple(replace(x, symbol=namer(x.symbol)) if x.symbol in OWN_NAMES else x for x in ports)
        for ports in (interface.inputs, interface.outputs)
    )
    sizes = replace(interface.sizes, classes=tuple(replace(x, bytes=size) for x in interface.sizes.classes[-1:]))
    banner = interface.banner.replace(" and one thread", "")
    return replace(interface, banner=banner, inputs=inputs, outputs=outputs, workspace_bytes=size, sizes=sizes)


def generate_cuda_project(program: Program, interface: Interface, target: Target) -> Project:
    assert target.gpu
    name, weights = interface.name, WeightsFile(program) if program.constants else None
    source, on_host = print_cuda(program, interface, weights), host_inputs(program)
    flags: tuple[str, ...] = ("--fmad=false", "-DTW_NO_FUSED_MULTIPLY_ADD") if interface.exact else ()
    flags += target.toolchain.extra_flags if target.toolchain else ()
    checks = list(enumerate(source.checks, FIRST_CHECK_STATUS))
    texts = {
        f"{name}.h": print_cuda_header(interface, len(weights or b""), on_host, checks, waits_for_device(program)),
        f"{name}.cu": source.text,
        "main.cpp": _example(interface, weights is not None, on_host),
        "CMakeLists.txt": _cmake_lists(name, flags, target.gpu.capability),
    }
    files = dict[str, Contents](library_headers(source.headers))
    files |= {path: text.encode() for path, text in texts.items()}
    if weights:
        files[f"{name}_weights.bin"] = weights
    return Project(interface, source, files, (f"{name}.cu",), flags, False)


def _cmake_lists(name: str, flags: Sequence[str], capability: int) -> str:
    library, example = cmake_targets(name)
    options = " ".join('"' + "".join(f"\\{c}" if c in '\\"$;' else c for c in flag) + '"' for flag in ("-O2", *flags))
    return f"""\
cmake_minimum_required(VERSION 3.18)
project({name} LANGUAGES CXX)

# NVIDIA's Python wheels keep the runtime in a folder that their nvcc does not search.
get_filename_component(tw_cuda_programs "${{CMAKE_CUDA_COMPILER}}" DIRECTORY)
if(EXISTS "${{tw_cuda_programs}}/../lib/libcudart_static.a")
  string(APPEND CMAKE_CUDA_FLAGS " -L\\"${{tw_cuda_programs}}/../lib\\"")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES {capability})
endif()
enable_language(CUDA)

add_library({library} STATIC {name}.cu)
add_library({name}::{name} ALIAS {library})
set_target_properties({library} PROPERTIES OUTPUT_NAME {name} POSITION_INDEPENDENT_CODE ON CUDA_STANDARD 17)
target_include_directories({library} INTERFACE "${{CMAKE_CURRENT_SOURCE_DIR}}")
target_compile_options({library} PRIVATE {options})

if(EXISTS "${{CMAKE_CURRENT_SOURCE_DIR}}/main.cpp")
  add_executable({example} main.cpp)
  target_include_directories({example} SYSTEM PRIVATE ${{CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}})
  target_compile_definitions({example} PRIVATE "WEIGHTS_FOLDER=\\"${{CMAKE_CURRENT_SOURCE_DIR}}\\"")
  target_link_libraries({example} PRIVATE {library})
endif()
"""


_HELPERS = """\
#ifndef WEIGHTS_FOLDER
#define WEIGHTS_FOLDER "."
#endif

static void check(int status) {
  if (status == TW_OK) return;
  const char* text = status < TW_CUDA_ERROR ? cudaGetErrorString(cudaError_t(TW_CUDA_ERROR - status)) : "refused";
  fprintf(stderr, "the run failed with status %d: %s\\n", status, text);
  exit(1);
}

static void check(cudaError_t error) { check(error ? TW_CUDA_ERROR - int(error) : int(TW_OK)); }

// The contents of a file, or zeros if there is no path.
static void* contents(const char* path, size_t bytes) {
  void* data = calloc(bytes + 1, 1);
  FILE* file = path ? fopen(path, "rb") : nullptr;
  if (!data || (path && (!file || fread(data, 1, bytes + 1, file) != bytes))) {
    fprintf(stderr, "%s: expected a file of %zu bytes\\n", path ? path : "memory", bytes);
    exit(2);
  }
  if (file) fclose(file);
  return data;
}

static void* on_device(size_t bytes, const void* data = nullptr) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes + 1));
  if (data) check(cudaMemcpy(memory, data, bytes, cudaMemcpyHostToDevice));
  return memory;
}

template <class T>
static void print(int number, const void* output, int count) {
  T values[10];
  check(cudaMemcpy(values, output, count * sizeof(T), cudaMemcpyDeviceToHost));
  printf("output %d:", number);
  for (int i = 0; i < count; ++i) printf(" %g", static_cast<double>(values[i]));
  printf("\\n");
}
"""


def _example(interface: Interface, has_weights: bool, on_host: Collection[str]) -> str:
    name, macro, sizes = interface.name, interface.macro, interface.sizes
    lines = comment(
        f"Runs {name} once and prints the start of each output.\n"
        "Arguments name a file of raw little-endian values for each input. Inputs without one are zero."
    )
    lines += ["#include <cuda_runtime.h>", "#include <stdio.h>", "#include <stdlib.h>", "", f'#include "{name}.h"', ""]
    lines += [_HELPERS, "int main(int argc, char** argv) {"]
    lines.append(
        "  const auto input = [=](int n, size_t size) { return contents(n + 1 < argc ? argv[n + 1] : 0, size); };"
    )
    if sizes:
        usual = ", ".join(str(dimension.typical) for dimension in sizes.dimensions)
        lines.append(f"  const {name}_sizes sizes{{{usual}}};  // {', '.join(sizes.fields.values())}")
    lines.append("  const void* inputs[] = {")
    for n, port in enumerate(interface.inputs):
        length = f"{macro}_INPUT_{n}_BYTES" if is_fixed(port.shape) else sizes.product(port.dtype.size, port.shape)
        given = f"input({n}, {length})"
        lines.append(f"      {given if port.buffer in on_host else f'on_device({length}, {given})'},")
    lines += [f"      {'&sizes' if sizes else 'nullptr'},", "  };", "  void* outputs[] = {"]
    lines += [f"      on_device({macro}_OUTPUT_{n}_BYTES)," for n in range(len(interface.outputs))]
    lines += ["      nullptr,", "  };", f"  void* workspace = on_device({macro}_WORKSPACE_BYTES);"]
    lines.append(f"  void* weights = on_device({macro}_WEIGHTS_BYTES);")
    if has_weights:
        lines.append(f'  const void* file = contents(WEIGHTS_FOLDER "/" {macro}_WEIGHTS_FILE, {macro}_WEIGHTS_BYTES);')
        lines.append(f"  check({name}_upload_weights(weights, file, {macro}_WEIGHTS_BYTES, nullptr));")
    lines.append(f"  check({name}_run(inputs, outputs, workspace, weights, nullptr));")
    lines.append(f"  check({name}_finish(workspace, nullptr));")
    for n, port in enumerate(interface.outputs):
        lines.append(f"  print<{cpp_type(port.dtype)}>({n}, outputs[{n}], {min(10, port.bytes // port.dtype.size)});")
    return "\n".join([*lines, "  return 0;", "}"]) + "\n"
