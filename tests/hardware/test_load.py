import pytest

from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.host import detect_host
from tilewright.hardware.load import builtin_names, load_target, target_text
from tilewright.hardware.units import parse_size

FILE = """\
version: 1
name: mine
frequency: 500 MHz
memories:
  - name: DRAM
    bandwidth: 4 GB/s
  - name: buffer
    kind: scratchpad
    size: 256KiB
    fanout: {x: 4, y: 2}
  - name: local
    size: 64
"""


def load(tmp_path, text):
    path = tmp_path / "my target.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_target(path)


@pytest.mark.parametrize("name", builtin_names())
def test_a_printed_target_reads_back(name, tmp_path):
    target = load_target(name.upper())
    assert target.name == name
    assert load(tmp_path, target_text(name)) == load(tmp_path, target_text(target)) == target


def test_units_and_instances(tmp_path):
    target = load(tmp_path, FILE)
    assert [(m.size, m.instances) for m in target.memories] == [(None, 1), (262144, 1), (64, 8)]
    assert (target.memories[0].bandwidth, target.units, target.toolchain) == (8, 8, None)
    assert [parse_size(s) for s in ("256kib", "256 KB", "262_144", "1.5M")] == [262144, 256000, 262144, 3 << 19]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding, tmp_path):
    text = FILE.replace("kind: scratchpad", "Kind: ScratchPad").replace("\n", "\r\n")
    assert load(tmp_path, text.encode(encoding)) == load(tmp_path, FILE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r"),
        (" ", "\xa0"),
        (FILE, f"```yaml\n{FILE}```\n"),
        ("version: 1", "version: '1'"),
        ("x: 4", 'x: "4"'),
        ("256KiB", "262_144"),
        ("256KiB", "256 k"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_files_as_people_type_and_paste_them(old, new, tmp_path, caplog):
    assert load(tmp_path, FILE.replace(old, new)) == load(tmp_path, FILE)
    assert not caplog.messages


def test_other_spellings(tmp_path):
    more = "arithmetic: {energy: 2 \u00b5J, function_cycles: {exp: '8'}}\ntoolchain: {architecture: ARM64}"
    target = load(tmp_path, FILE.replace("mine", "2024") + more)
    assert (target.name, target.toolchain.architecture) == ("2024", "aarch64")
    assert (target.arithmetic.energy, target.arithmetic.function_cycles) == (2e6, (("exp", 8),))


def test_a_decimal_kilobyte_gets_a_notice(tmp_path, caplog):
    assert load(tmp_path, FILE.replace("256KiB", "256 KB")).memories[1].size == 256_000
    assert caplog.messages == ["'256 KB' is taken as 256,000 bytes. For 262,144, write KiB in place of KB."]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size: 256KiB", "sise: 256KiB", r"yaml:9: unknown key 'sise'\s+Did you mean 'size'"),
        ("256KiB", "256KiiB", r"yaml:9: .*\s+Did you mean 'KiB'"),
        ("256KiB", "262,144", r"yaml:9: .*\s+.*A comma is ambiguous"),
        ("scratchpad", "scrachpad", r"yaml:8: .*\s+Did you mean 'scratchpad'"),
        ("x: 4", "x: 0", r"yaml:10: x should be greater"),
        ("x: 4", "x: true", r"yaml:10: x should be a valid integer"),
        ("size: 64", "size: -1", r"yaml:12: a size cannot be negative"),
        ("version: 1", "version: 2\nnovel: 1", r"yaml:1: this target file has version 2"),
        ("version: 1", "", r"'version' is missing"),
        ("frequency: 500 MHz", "", r"yaml:6: a bandwidth per second needs a frequency"),
        ("name: local", "name: Buffer", r"yaml:11: two levels"),
        ("name: mine", "name: mine\nname: yours", r"yaml:3: 'name' is given twice"),
        ("    size: 64", "\tsize: 64", r"yaml:12: this is not valid YAML"),
        ("name: mine", "name: mine\nvector: {instructions: [fmaa]}", r"yaml:3: .*\s+Did you mean 'fma'"),
        ("name: mine", "name: " + "[" * 300 + "]" * 300, "limit of 200"),
        ("name: mine", "name: &a [*a]", "no finished anchor"),
        ("name: mine", "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)), "limit"),
        (FILE, "", "empty"),
    ],
    ids=lambda value: value[:16],
)
def test_mistakes_are_located(old, new, message, tmp_path):
    with pytest.raises(TilewrightError, match=message):
        load(tmp_path, FILE.replace(old, new))


def test_a_mistyped_name():
    with pytest.raises(TilewrightError, match="Did you mean 'generic'"):
        load_target("generik")


V3 = "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3 avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"
V4 = V3 + " avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.mark.parametrize(
    ("machine", "info", "cpu", "width", "instructions"),
    [
        ("x86_64", f"flags : {V4} avx512_vnni", "x86_64_v4-prefer_256_bit+avx512vnni", 64, "fma dot_u8_i8 dot_i16_i16"),
        ("x86_64", f"flags : {V4} avx_vnni", "x86_64_v4-prefer_256_bit", 64, "fma dot_i16_i16"),
        ("x86_64", f"flags : {V3} avx_vnni", "x86_64_v3+avxvnni", 32, "fma dot_u8_i8 dot_i16_i16"),
        ("AMD64", "", "x86_64", 16, "dot_i16_i16 transpose_32"),
        ("aarch64", "Features : fp asimd asimddp", "generic+dotprod", 16, "fma dot_i8_i8"),
        ("aarch64", "Features : asimd asimddp\nFeatures : asimd", "generic", 16, "fma dot_i8_i8_pairs"),
        ("s390x", "", "", 0, ""),
    ],
)
def test_detection(machine, info, cpu, width, instructions, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(info)
    target = detect_host(tmp_path, machine, 4)
    assert (target.toolchain.cpu, target.vector.bytes) == (cpu, width)
    assert target.vector.instructions == set(instructions.split())
    assert [(cache.name, cache.instances) for cache in target.caches] == [("L3", 1), ("L2", 4), ("L1", 4)]
