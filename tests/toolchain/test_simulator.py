import json
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.devices import needs, on
from tests.harness import assert_close, build
from tests.scratchpads import with_scratchpad
from tilewright.hardware.load import load_target, target_text

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
g (float[2, 3] x, int32[5] n) => (float[2, 2] y, int32[5] m)
<float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
    p = MatMul(x, w)
    y = Relu(p)
    m = Mul(n, n)
}"""
INPUTS = {"x": np.array([[1, 0, -1], [2, 1, 0]], np.float32), "n": np.arange(5, dtype=np.int32)}
EXPECTED = {"y": np.array([[0, 0], [5, 8]], np.float32), "m": np.array([0, 1, 4, 9, 16], np.int32)}


@pytest.fixture
def model_file(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def edited(tmp_path, target, old, new):
    text = target_text(target)
    assert old in text
    (tmp_path / "board.yaml").write_text(text.replace(old, new))
    return tmp_path / "board.yaml"


def assert_expected(results):
    for name, expected in EXPECTED.items():
        assert_close(results[name], expected, 0)


@on()
def test_a_model_runs_on_the_simulator(target):
    assert_expected(build(MODEL, target).run(INPUTS))


@on("hexagon-v66", "cortex-m4")  # the library takes a quarter of a minute to build for each
def test_float_functions_come_from_the_support_library(target):
    functions = {"Sin": np.sin, "Log": np.log, "Atan": np.arctan, "Sinh": np.sinh, "Sqrt": np.sqrt, "Round": np.rint}
    outputs = ", ".join(f"float[9] {name.lower()}" for name in functions)
    body = " ".join(f"{name.lower()} = {name}(x)" for name in functions)
    text = f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[9] x, double[9] d) => ({outputs}, double[9] power) {{ {body} power = Pow(d, d) }}"""
    x = np.arange(1, 10, dtype=np.float32) / 2
    results = build(text, target).run({"x": x, "d": x.astype(np.float64)})
    for name, function in functions.items():
        assert_close(results[name.lower()], function(x), 1e-6)
    assert_close(results["power"], x.astype(np.float64) ** x, 1e-14)


@on("hexagon-v66", "cortex-m4")
def test_a_failed_check_on_the_device_is_reported(target):
    text = """<ir_version: 10, opset_import: ["": 21]>
        g (int32[4] x, int32[1] i) => (int32[1] y) { y = Gather(x, i) }"""
    with pytest.raises(tw.TilewrightError, match="Check the values"):
        build(text, target).run({"x": np.zeros(4, np.int32), "i": np.array([9], np.int32)})


@on("hexagon-v66", "cortex-m55")
def test_the_layers_counts_add_up_and_repeat(target):
    model = build(MODEL, target)
    first, second = model.profile(INPUTS), model.profile(INPUTS)
    assert first["packets"] == second["packets"] > 0
    assert [x["name"] for x in first["layers"]] == [x["name"] for x in model.report["layers"]]
    assert 0 <= first["packets"] - sum(layer["packets"] for layer in first["layers"]) < 200


@needs("hexagon-v66")
def test_the_commands_work_on_a_simulator(cli, model_file):
    status, out, _ = cli("validate", model_file, "--target", "hexagon-v66", "--layers", "--json")
    assert status == 0 and json.loads(out)["passed"] and len(json.loads(out)["layers"]) == 2
    status, out, _ = cli("bench", model_file, "--target", "hexagon-v66", "--layers")
    assert status == 0 and "packets" in out and "predicted" in out


@on("host", "hexagon-v66", "cortex-m4")
def test_the_emitted_program_maps_raw_inputs_to_raw_outputs(cli, model_file, tmp_path, target):
    assert cli("compile", model_file, "-o", tmp_path / "out", "--target", target, "--emit", "bin")[0] == 0
    assert "net_run" in (tmp_path / "out" / "net.s").read_text()
    toolchain = load_target(target).toolchain
    (tmp_path / "in").write_bytes(b"".join(x.tobytes() for x in INPUTS.values()))
    for name in ["net.elf", *["net.bin"] * bool(toolchain.flash)]:
        with open(tmp_path / "in", "rb") as given:
            command = [*toolchain.simulator, tmp_path / "out" / name]
            ran = subprocess.run(command, stdin=given, capture_output=True, timeout=60, check=True)
        assert ran.stdout == b"".join(x.tobytes() for x in EXPECTED.values())


def test_a_missing_simulator_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for target, package in (("hexagon-v66", "qemu-user"), ("cortex-m4", "qemu-system-arm")):
        with pytest.raises(tw.TilewrightError, match=f"Debian package {package}"):
            build(MODEL, target).run(INPUTS)


@needs("riscv64")
def test_a_run_is_stopped_at_the_time_limit(monkeypatch):
    def spin(a, n):
        for i in range(n):
            for j in range(n):
                a[0] = a[0] * a[0] + i - j

    inputs = {"a": np.ones(1, np.int32), "n": 1_000_000}
    monkeypatch.setenv("TILEWRIGHT_TIME_LIMIT", "0.3")
    with pytest.raises(tw.TilewrightError, match=r"time limit of 0\.3 s"):
        tw.compile(spin, "riscv64", inputs).run(inputs)


def test_a_target_file_names_its_own_compiler_and_simulator(tmp_path):
    log = tmp_path / "log"
    (wrapper := tmp_path / "wrapper.py").write_text(
        f"import os, sys\nopen({str(log)!r}, 'a').write(sys.argv[1] + '\\n')\nos.execvp(sys.argv[2], sys.argv[2:])"
    )
    command = shlex.join([sys.executable, str(wrapper)])
    own = f"toolchain:\n  compiler: {command} compiled g++\n  simulator: {command} simulated"
    model = build(MODEL, edited(tmp_path, "generic", "toolchain: {}", own))
    model.save(tmp_path / "out")
    assert not log.exists()
    assert_expected(model.run(INPUTS))
    assert set(log.read_text().split()) == {"compiled", "simulated"}


def test_a_simulator_that_fails_is_reported(tmp_path):
    model = build(MODEL, edited(tmp_path, "generic", "toolchain: {}", "toolchain: {simulator: [ls, --no-such-flag]}"))
    with pytest.raises(tw.TilewrightError, match=r"(?s)ended with status 2.*no-such-flag"):
        model.run(INPUTS)


def test_a_model_that_does_not_fit_the_board_is_refused(tmp_path):
    model = build(MODEL, edited(tmp_path, "cortex-m4", "size: 16 MiB", "size: 64"))
    with pytest.raises(tw.TilewrightError, match=r"limit of 64 .*RAM"):
        model.save(tmp_path / "out", emit="bin")
    assert not (tmp_path / "out").exists()


def test_code_that_does_not_fit_the_flash_is_refused(tmp_path):
    model = build(MODEL, edited(tmp_path, "cortex-m4", "size: 4 MiB", "size: 512"))
    with pytest.raises(tw.TilewrightError, match=r"over the limit that the board's FLASH sets"):
        model.save(tmp_path / "out", emit="bin")


@needs("cortex-m55")
def test_weights_that_do_not_fit_the_flash_go_to_the_external_one(tmp_path):
    model = build(MODEL, edited(tmp_path, "cortex-m55", "size: 512 KiB", "size: 64 KiB"), name="model")
    model.save(tmp_path / "out", emit="bin")
    weights = (tmp_path / "out" / "model_weights.bin").read_bytes()
    assert (tmp_path / "out" / "model_external.bin").read_bytes() == weights
    assert_expected(model.run(INPUTS))


@needs("hexagon-v66")
def test_a_boards_own_copy_routines_are_used_counted_and_built_again_when_they_change(tmp_path):
    routines = "  copies: {header: board.h, start: board_start, wait: board_wait}\n  simulator:"
    target = edited(tmp_path, "hexagon-v66", "  simulator:", routines)
    with pytest.raises(tw.TilewrightError, match=r"(?s)board\.h.*beside the target file"):
        build(MODEL, target).run(INPUTS)
    (tmp_path / "board.h").write_text("""
        #include "tilewright/checked_copies.h"
        static tw_checked_copies engine;
        inline void board_start(int channel, const tw_copy* copy) { tw_checked_start(&engine, channel, copy); }
        #include "wait.h"
    """)
    (tmp_path / "wait.h").write_text("inline void board_wait(int channel) { tw_checked_wait(&engine, channel); }")
    assert_expected((model := build(MODEL, target)).run(INPUTS))
    assert model.profile(INPUTS)["dma_bytes"] == model.report["predicted"]["dma_bytes"] > 0
    (tmp_path / "wait.h").write_text("inline void board_wait(int) {}")
    assert not np.array_equal(build(MODEL, target).run(INPUTS)["m"], EXPECTED["m"])


def test_a_native_run_counts_its_copies():
    model = build(MODEL, with_scratchpad(4096))
    assert model.profile(INPUTS, seconds=0)["dma_bytes"] == model.report["predicted"]["dma_bytes"] > 0


def test_cmake_builds_a_devices_project_with_this_machines_compiler(tmp_path):
    build(MODEL, "cortex-m55", name="net").save(tmp_path / "out")
    for arguments in (["-S", tmp_path / "out", "-B", tmp_path / "build"], ["--build", tmp_path / "build"]):
        subprocess.run(["cmake", *arguments], check=True, capture_output=True)
    assert "output 1: 0 0" in subprocess.check_output(tmp_path / "build" / "net_example", text=True)


def test_cmake_cross_builds_only_the_library_for_a_bare_board(tmp_path):
    build(MODEL, "cortex-m4", name="net").save(tmp_path / "out")
    settings = {
        "SYSTEM_NAME": "Generic",
        "CXX_COMPILER": "clang++",
        "CXX_COMPILER_TARGET": "arm-none-eabi",
        "CXX_FLAGS": "-ffreestanding",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
    }
    configure = ["-S", tmp_path / "out", "-B", tmp_path / "build", *(f"-DCMAKE_{k}={v}" for k, v in settings.items())]
    for arguments in (configure, ["--build", tmp_path / "build"]):
        subprocess.run(["cmake", *arguments], check=True, capture_output=True)
    assert b"cortex-m4" in (tmp_path / "build" / "libnet.a").read_bytes()
