"""What callers see of a model for a GPU: its header, and the functions beside its entry."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright.codegen.interface import WORKSPACE_ALIGN, Interface
from tilewright.codegen.spelling import comment_text, wrap_line
from tilewright.codegen.weights import WeightsFile
from tilewright.core.dtypes import format_shape
from tilewright.tree.launches.forms import VECTOR_BYTES

TENSOR_ALIGN = VECTOR_BYTES
CUDA_ERROR = -1000
"""The status of the CUDA error `e` is this less `e`."""


def control_bytes(words: int) -> int:
    return -(-4 * words // WORKSPACE_ALIGN) * WORKSPACE_ALIGN


def run_signature(name: str, unused: str = "") -> str:
    lists = f"{unused}const void* const* inputs, {unused}void* const* outputs"
    return f"int {name}({lists}, void* workspace, const void* weights, struct CUstream_st* stream)"


def _signatures(name: str) -> tuple[str, str]:
    return (
        f"int {name}_upload_weights(void* weights, const void* file, size_t bytes, struct CUstream_st* stream)",
        f"int {name}_finish(const void* workspace, struct CUstream_st* stream)",
    )


def other_functions(interface: Interface, weights: WeightsFile | None, words: str) -> list[str]:
    """`words` is where the control words are, if there are any."""
    upload, finish = _signatures(interface.name)
    body = ["  return (void)weights, (void)file, (void)stream, bytes ? TW_WRONG_WEIGHTS : TW_OK;"]
    if weights:
        stamp = ", ".join(f"{byte:#04x}" for byte in weights.stamp)
        body = [
            f"  const unsigned char digest[] = {{{stamp}}};",
            "  if (!weights || !file) return TW_BAD_ARGUMENT;",
            f"  if (bytes != {interface.macro}_WEIGHTS_BYTES) return TW_WRONG_WEIGHTS;",
            "  if (memcmp(tw::gpu::at(file, bytes - sizeof digest), digest, sizeof digest)) return TW_WRONG_WEIGHTS;",
            "  const cudaError_t error = cudaMemcpyAsync(weights, file, bytes, cudaMemcpyHostToDevice, stream);",
            "  return tw::gpu::status_of(error ? error : cudaStreamSynchronize(stream));",
        ]
    waiting = ["  if (!workspace) return TW_BAD_ARGUMENT;"] if words else ["  (void)workspace;"]
    waiting.append(f"  return tw::gpu::finish({words or 'nullptr'}, stream);")
    return [*wrap_line(f"{upload} {{"), *body, "}", "", f"{finish} {{", *waiting, "}"]


def print_cuda_header(
    interface: Interface, weights_bytes: int, on_host: Collection[str], checks: Sequence[tuple[int, str]], waits: bool
) -> str:
    name, macro, sizes = interface.name, interface.macro, interface.sizes
    upload, finish = _signatures(name)
    lines = [f"/* {comment_text(line)} */" for line in interface.banner.split("\n")]
    lines += [
        f"#ifndef {macro}_TILEWRIGHT_H",
        f"#define {macro}_TILEWRIGHT_H",
        "",
        '#include "tilewright/context.h"',
        "",
        "struct CUstream_st; /* A cudaStream_t points to one. */",
        "",
        "/* The caller owns the workspace and the weights, both in device memory and aligned alike. The contents of",
        " * the workspace do not matter, and runs at the same time need one each. */",
        f"#define {macro}_WORKSPACE_BYTES {interface.workspace_bytes}",
        f"#define {macro}_WORKSPACE_ALIGN {WORKSPACE_ALIGN}",
        f"#define {macro}_WEIGHTS_BYTES {weights_bytes}",
        *([f'#define {macro}_WEIGHTS_FILE "{name}_weights.bin"'] if weights_bytes else []),
        "",
        *sizes.declarations(name, len(interface.inputs), [port.shape for port in interface.outputs]),
        f"/* Tensors are dense and row-major, in device memory, at a multiple of {TENSOR_ALIGN} bytes. No output",
        " * may overlap another tensor. The lists of pointers, and any sizes, are in the host's memory. */",
    ]
    for kind, ports in (("INPUT", interface.inputs), ("OUTPUT", interface.outputs)):
        lines.append(f"#define {macro}_{kind}S {len(ports) + bool(sizes and kind == 'INPUT')}")
        for number, port in enumerate(ports):
            about = f"{comment_text(port.name)}: {port.dtype.value} {comment_text(format_shape(port.shape))}"
            about += "; may be the same array as its input" if port.updates else ""
            about += "; in the host's memory" if port.buffer in on_host else ""
            lines.append(f"#define {macro}_{kind}_{number}_BYTES {port.bytes} /* {about} */")
            lines.append(f"#define {macro}_{kind}_{number}_ELEMENTS {port.bytes // port.dtype.size}")
    lines += ["", "#ifdef __cplusplus", 'extern "C" {', "#endif", "", *sizes.prototypes(name)]
    lines += [
        "/* Each returns TW_OK (0), another status of tilewright/context.h, or TW_CUDA_ERROR less a cudaError_t.",
        *(f" *   {status}: {comment_text(message)}" for status, message in checks),
        " */",
        "",
        "/* Checks the weights file's contents, copies them to the device, and waits for the copy. Call it once. */",
        f"{upload};",
        "",
        "/* Enqueues one run, and allocates nothing. It waits for the stream only to learn whether a long loop goes",
        " * on. Where it never does, it can be captured in a CUDA graph. */",
        f"#define {macro}_RUN_WAITS {int(waits)}",
        *wrap_line(f"{run_signature(f'{name}_run')};"),
        "",
        "/* Waits for the stream, and returns any error of its kernels, or the last run's first failed check. */",
        f"{finish};",
        "",
        "#ifdef __cplusplus",
        "}",
        "#endif",
        "",
        "#endif",
    ]
    return "\n".join(lines) + "\n"
