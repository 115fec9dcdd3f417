"""The host on systems without /proc, and its cores under a CPU quota."""

import os

import pytest
from archspec.cpu import detect

import tilewright as tw
from benchmarks.application import WARNINGS, execute
from tests.project.support import adder, require
from tilewright.codegen.project import library_headers
from tilewright.hardware.host import detect_host
from tilewright.toolchain.files import write_files

APPLE = {"machdep.cpu.brand_string": "Apple M2 Pro"}
HASWELL_MAC = {
    "machdep.cpu.brand_string": "Intel(R) Core(TM) i7",
    "machdep.cpu.vendor": "GenuineIntel",
    "machdep.cpu.features": "SSE2 SSE3 SSSE3 FMA CX16 SSE4.1 SSE4.2 MOVBE POPCNT XSAVE AVX1.0 F16C",
    "machdep.cpu.leaf7_features": "BMI1 AVX2 BMI2",
    "machdep.cpu.extfeatures": "LAHF LZCNT",
}


@pytest.mark.parametrize(
    ("machine", "said", "cpu"),
    [
        ("arm64", APPLE, "generic+dotprod+bf16"),
        ("arm64", {"machdep.cpu.brand_string": "Apple A18 Pro"}, "generic+dotprod"),
        ("x86_64", HASWELL_MAC, "x86_64_v3"),
    ],
)
def test_a_mac(machine, said, cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(detect.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(detect, "_darwin_sysctl_data", lambda: said)
    assert detect_host(tmp_path, machine).toolchain.cpu == cpu


@pytest.mark.x86_64
def test_the_way_of_windows_finds_what_linux_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(detect, "detected_info", detect.cpuid_info)
    assert detect_host(tmp_path).toolchain == detect_host().toolchain


QUOTAS = [
    ("0::/\n", {"cpu.max": "150000 100000"}, 2),
    ("0::/\n", {"cpu.max": "max 100000"}, 64),
    ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000", "c/cpu.max": "1 1"}, 3),
    ("4:cpuset:/b\n3:cpu,cpuacct:/a\n", {"cpu/a/cpu.cfs_quota_us": "50000", "cpu/a/cpu.cfs_period_us": "10000"}, 5),
    ("3:cpu:/docker/1f\n", {"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ("junk\n", {"cpu.max": ""}, 64),
]
PRINTS_CORES = """
#include <stdio.h>
#include "tilewright/system.h"
int main(int, char** argv) { return chdir(argv[1]) || printf("%d", tw::os::within_quota(64)) < 0; }
"""


def test_more_threads_than_the_quota_get_a_notice_for_this_machine_alone(monkeypatch, caplog):
    monkeypatch.setattr("tilewright.api.targets.cpu_quota", lambda: 2)
    for target, threads in (("host", 2), ("generic", 8), ("host", 8)):
        tw.compile(adder(1, 2), target, threads=threads)
    assert caplog.messages == ["The CPU quota here is 2, so that many threads will take the 8 shares of a loop."]


def test_python_and_the_thread_pool_read_a_quota_alike(tmp_path, monkeypatch):
    require("g++")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    write_files(tmp_path, {**library_headers(["system.h"]), "cores.cpp": PRINTS_CORES.encode()})
    execute("g++", *WARNINGS, '-DTW_SYSTEM_ROOT="."', tmp_path / "cores.cpp", "-o", tmp_path / "cores")
    for number, (groups, files, cores) in enumerate(QUOTAS):
        limits = {f"sys/fs/cgroup/{name}": f"{text}\n".encode() for name, text in files.items()}
        write_files(root := tmp_path / str(number), {"proc/self/cgroup": groups.encode(), **limits})
        assert (detect_host(root).cores, int(execute(tmp_path / "cores", root))) == (cores, cores), groups
