"""Compares the array dumps of the optimized files, in `exact` mode, with those of the originals."""

import subprocess

from benchmarks.polybench.suite import CLANG
from benchmarks.table import print_row

_ODD = "N=283 M=271 NI=263 NJ=241 NK=277 NL=251 NM=259 NQ=23 NR=19 NP=53 NX=131 NY=277 W=131 H=77 TSTEPS=19 TMAX=21"
SIZES = {"MINI": ["-DMINI_DATASET"], "MEDIUM": ["-DMEDIUM_DATASET"], "odd": [f"-D{x}" for x in _ODD.split()]}
_TAKEN = b"  return 1;\n}"


def _with_every_digit(text):
    """PolyBench prints two decimals. Its floats are printed here with all their bits."""
    return text.replace(
        b"/* Array initialization. */",
        b'#ifndef DATA_TYPE_IS_INT\n#undef DATA_PRINTF_MODIFIER\n#define DATA_PRINTF_MODIFIER "%a "\n#endif',
    )


def check_dumps(kernels, folder, threads, sizes, compilers):
    """Each file is optimized once, as it is, and then built at every size."""
    print_row("Kernel", [f"{compiler} {size}" for compiler in compilers for size in sizes])
    print_row("---", ["---"] * (len(compilers) * len(sizes)))
    failed, runtime = False, folder / "polybench.o"
    subprocess.run(
        ["gcc", "-c", kernels[0].utilities / "polybench.c", f"-I{kernels[0].utilities}", "-o", runtime], check=True
    )
    for kernel in kernels:
        ours, cells = kernel.optimized(threads, "exact").replace(_TAKEN, b'  puts("optimized");\n' + _TAKEN), []
        for compiler in compilers:
            for size in sizes:
                flags = ["-DN=43", "-DTSTEPS=19"] if size == "odd" and b"_3D(A,N,N,N" in ours else SIZES[size]
                command = [
                    CLANG if compiler == "clang" else compiler,
                    "-march=native",
                    "-ffp-contract=off",
                    "-DPOLYBENCH_DUMP_ARRAYS",
                    *flags,
                ]
                sides = (
                    (kernel.path.read_bytes(), ["-O1"]),
                    (ours, ["-O2", *(["-fopenmp"] if threads > 1 and compiler == "gcc" else [])]),
                )
                programs = (
                    kernel.build(_with_every_digit(text), command + own, folder / "dump", runtime)
                    for text, own in sides
                )
                original, new = (subprocess.run([x], capture_output=True, check=True) for x in programs)
                cells.append("DIFFERS" if new.stderr != original.stderr else "identical" if new.stdout else "NOT TAKEN")
        print_row(kernel.name, cells)
        failed |= set(cells) != {"identical"}
    return not failed
