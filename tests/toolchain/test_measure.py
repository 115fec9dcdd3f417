import numpy as np
import pytest

from tilewright.hardware.host import detect_host
from tilewright.hardware.load import load_target, target_text
from tilewright.toolchain.measure import CHAINS, Probes, measure_host
from tilewright.toolchain.native import aligned_bytes

AVX512 = (
    "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3 avx avx2 bmi1 bmi2 f16c fma abm movbe xsave "
    "avx512f avx512bw avx512cd avx512dq avx512vl"
)


def test_the_measured_host_is_a_target_file_for_the_same_instructions(tmp_path):
    host = load_target("host")
    measured = measure_host(host, seconds=0.002)
    (tmp_path / "mine.yaml").write_text(target_text(measured))
    assert load_target(tmp_path / "mine.yaml") == measured != host
    assert (measured.toolchain, measured.vector.instructions) == (host.toolchain, host.vector.instructions)
    assert [level.size for level in measured.memories] == [level.size for level in host.memories]


def test_a_ring_at_the_address_of_an_earlier_one_is_followed_from_its_own_start():
    probes, memory = Probes(load_target("host"), seconds=0.001), aligned_bytes(1 << 16).view(np.uint32)
    for first, count in ((8192, 12288), (0, 1024)):
        memory[:] = 1 << 31
        memory[first:count] = np.roll(np.arange(first, count), -1)
        memory[count : count + CHAINS] = first
        probes.cycles("independent_load", memory, count)
        assert all(first <= place < count for place in memory[count : count + CHAINS])


@pytest.mark.parametrize("arguments", [["eyeriss"], []])
def test_only_the_host_can_be_measured(arguments, cli):
    status, _, error = cli("targets", *arguments, "--measure")
    assert status and "only the host" in error


def test_families_differ_only_in_what_predictions_use(tmp_path):
    def detected(vendor, family):
        (tmp_path / "proc").mkdir(exist_ok=True)
        (tmp_path / "proc/cpuinfo").write_text(f"vendor_id : {vendor}\ncpu family : {family}\nflags : {AVX512}")
        return detect_host(tmp_path, "x86_64", 4)

    def for_tiles(target):
        levels = [(x.size, x.read_bandwidth, x.write_bandwidth, x.instances) for x in target.memories]
        return target.vector, target.fork, target.saturating_cores, target.crossing_slowdown, levels

    zen4, zen5, intel = detected("AuthenticAMD", 25), detected("AuthenticAMD", 26), detected("GenuineIntel", 6)
    assert [target.issue.turns for target in (zen4, zen5, intel)] == [2, 1, 1]
    assert for_tiles(zen4) == for_tiles(zen5) == for_tiles(intel) == for_tiles(detected("other", 1))
