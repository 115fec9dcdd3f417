"""One library for several targets: one copy of the weights, the right choice at run time, and what is refused."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks.application import C_COMPILERS, WARNINGS, build_library, execute
from tests.decoder import DIMS, WORDS, advance, decoder, expected_logits
from tests.devices import needs
from tests.frontend.onnx.models import floats, onnx_runtime, parse
from tests.harness import assert_close, run_guarded
from tests.project.support import DIGITS, adder, contents, dense_model, mixed_model, require
from tilewright.hardware.families import load_targets
from tilewright.hardware.load import load_target, target_text
from tilewright.toolchain.native import runs_here

FAMILY = "x86-64-any" if platform.machine() == "x86_64" else "aarch64-any"


def runnable(model):
    return [model, *(x for x in model.for_each_target if x is not model.running and runs_here(x.options.target))]


def test_the_best_target_comes_first_however_they_are_listed():
    names = ["x86-64-v4", "x86-64-v3", "x86-64"]
    for given in ("X86_64_ANY", names[::-1], "x86-64, x86-64-v4,x86-64-v3", ["x86-64-v3", "x86-64-any"]):
        assert [target.name for target in load_targets(given)] == names
    assert [target.name for target in load_targets(["generic", "aarch64-base", "aarch64"])][::2] == [
        "aarch64",
        "generic",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target x86-64-v3 --target aarch64", "different architectures"),
        ("--target cortex-m4 --target cortex-m55", "only code for x86-64 and AArch64"),
        ("--target x86-64 --target eyeriss", "no toolchain"),
        ("--target x86-64-all", "Did you mean 'x86-64-any'"),
        ("--target x86-64-any --tune 1", "--tune cannot be combined"),
        ("--target x86-64-any --schedule blocks", "--schedule cannot be combined"),
    ],
)
def test_what_cannot_share_a_library_is_refused_before_anything_is_written(options, message, cli, tmp_path):
    status, _, error = cli("compile", DIGITS, "-o", tmp_path / "out", *options.split())
    assert status == 2 and message in error and not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["x86-64-any", "aarch64-any"])
def test_integer_weights_are_stored_once(family):
    source, _, options = dense_model(8, quantized=True)
    assert 160 * 208 + 208 * 40 < tw.compile(source, family, **options).report["weights_bytes"] < 47_000


@pytest.mark.parametrize("ending", ["Identity", "GlobalAveragePool"], ids=["rival axes", "parts of a deep sum"])
def test_choices_that_change_the_weights_are_the_same_for_all_targets(ending):
    text = (
        f"(float[1, 512, 7, 7] x) => (float[1, 128, ?, ?] y) {{ a = Conv<pads = [1, 1, 1, 1]>(x, w)  y = {ending}(a) }}"
    )
    model = tw.compile(parse(text, w=(weights := floats(128, 512, 3, 3))), "x86-64-any", float_mode="fast")
    assert len({"winograd" in x.schedule for x in model.for_each_target}) == 1
    assert (
        model.report["weights_bytes"] < 1.01 * tw.compile(parse(text, w=weights), "x86-64-v4").report["weights_bytes"]
    )


def test_targets_that_cannot_share_a_form_keep_both_and_say_so(caplog):
    source, _, options = dense_model(8, quantized=True)
    assert tw.compile(source, ["x86-64", "generic"], **options).report["weights_bytes"] > 2 * 160 * 208
    assert "different forms" in caplog.text


def test_every_target_is_right_at_every_size_within_the_common_workspace():
    source, inputs, _ = dense_model("rows")
    many = np.tile(inputs["x"], (40, 1))
    model = tw.compile(source, FAMILY, dims={"rows": (1, 320)}, threads=2)
    assert model.report["ram_bytes"] == max(x["ram_bytes"] for x in model.report["targets"])
    assert model.interface.workspace_for([many[:3]]) < model.report["ram_bytes"] / 4
    for each in runnable(model):
        for rows in (3, 301):
            expected = onnx_runtime(source).run(None, {"x": many[:rows]})[0]
            assert_close(run_guarded(each, {"x": many[:rows]})["y"], expected)


def test_a_failed_check_has_one_meaning_for_all_targets():
    source = parse("(float[4] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }")
    with pytest.raises(tw.TilewrightError, match="outside the range"):
        tw.compile(source, FAMILY).run({"x": np.zeros(4, np.float32), "i": np.array([1, 9])})


def test_a_loop_nest():
    def double(a):
        for i in range(a.shape[0]):
            a[i] = 2 * a[i]

    inputs = {"a": np.arange(37, dtype=np.float32)}
    assert (tw.compile(double, FAMILY, inputs).run(inputs)["a"] == 2 * inputs["a"]).all()


def test_compiling_for_one_target_again_removes_the_others_files(tmp_path):
    for folder, targets in (("out", FAMILY), ("out", "generic"), ("alone", "generic")):
        tw.compile(adder(1, 2), targets).save(tmp_path / folder)
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


@pytest.mark.tools
@pytest.mark.parametrize("options", [{"threads": 2}, {"max_ram": 600_000}], ids=["threads", "a limit on RAM"])
def test_convolutions_share_their_weights(options):
    source, inputs = mixed_model()
    model, single = (tw.compile(source, x, inputs, **options) for x in (FAMILY, load_targets(FAMILY)[0]))
    assert model.report["weights_bytes"] < 1.1 * single.report["weights_bytes"]
    assert model.report["ram_bytes"] <= options.get("max_ram", 1 << 30)
    assert_close(run_guarded(model, inputs)["output"], onnx_runtime(source).run(None, inputs)[0])


@pytest.mark.tools
def test_a_decoder_with_state():
    model, tokens = tw.compile(decoder(), FAMILY, state="auto", dims=DIMS), list(range(3, WORDS, 9))
    assert model.report["weights_bytes"] < 1.1 * tw.compile(decoder(), state="auto", dims=DIMS).report["weights_bytes"]
    session = model.session()
    logits = [advance(session, part) for part in (tokens[:7], tokens[7:8], tokens[8:])]
    assert_close(np.vstack(logits), expected_logits(tokens))


def on_emulated(target, cpu):
    target = load_target(target)
    return replace(target, toolchain=replace(target.toolchain, simulator=("env", "qemu-aarch64", "-cpu", cpu)))


@pytest.mark.tools
@needs("aarch64")
def test_arm_with_and_without_dot_products():
    source, inputs, options = dense_model(8, quantized=True)
    for cpu in ("max", "cortex-a53"):
        model = tw.compile(source, [on_emulated(name, cpu) for name in ("aarch64", "aarch64-base")], **options)
        assert model.run(inputs)["y"].tobytes() == model.evaluate(inputs)["y"].tobytes()
    with pytest.raises(tw.TilewrightError, match="lacks instructions"):
        tw.compile(source, on_emulated("aarch64", "cortex-a53"), **options).run(inputs)


CALLS_EVERYTHING = r"""
#include <stdio.h>

#include "net.h"

_Alignas(NET_WORKSPACE_ALIGN) static char workspace[NET_WORKSPACE_BYTES + 1];
static float x[NET_INPUT_0_ELEMENTS], y[NET_OUTPUT_0_ELEMENTS];

int main(void) {
  const net_sizes sizes = {300};
  const void* inputs[] = {x, &sizes};
  void* outputs[] = {y};
  int32_t shape[NET_OUTPUT_0_RANK];
  for (int i = 0; i < NET_INPUT_0_ELEMENTS; ++i) x[i] = 1;
  if (net_output_shape(&sizes, 0, shape) || shape[0] != 300 || !net_workspace_bytes(&sizes)) return 1;
  const int status = net_run(inputs, outputs, workspace);
  net_stop_threads();
  printf("%s %d %f", net_target() ? net_target() : "none", status, y[300 * 40 - 1]);
}
"""


@pytest.mark.tools
@pytest.mark.x86_64
@pytest.mark.parametrize(
    ("compiler", "target", "choices"),
    [
        ("g++", "x86-64-any", ["x86-64", "x86-64", "x86-64-v3"]),
        ("g++", "x86-64-v4", ["none", "none", "none"]),
        ("clang++", "x86-64-v3", ["none", "none", "x86-64-v3"]),
    ],
)
def test_a_program_on_emulated_processors(compiler, target, choices, tmp_path):
    require("cmake", "qemu-x86_64", compiler)
    source = dense_model("rows")[0]
    tw.compile(source, target, dims={"rows": (1, 320)}, threads=2, name="net").save(tmp_path)
    # Without the C library's <stdint.h>, the code asks the processor itself, as it does on other systems.
    alone = ["-Wno-builtin-macro-redefined", "-U__STDC_HOSTED__", "-D__STDC_HOSTED__=0"] if "clang" in compiler else []
    library = build_library(tmp_path, "net", tmp_path / "build", compiler, alone)
    assert not alone or "cpuid_feature_leaf" not in execute("nm", library)
    (tmp_path / "program.c").write_text(CALLS_EVERYTHING)
    execute(C_COMPILERS[compiler], *WARNINGS, tmp_path / "program.c", library, "-pthread", "-o", tmp_path / "program")
    expected = onnx_runtime(source).run(None, {"x": np.ones((1, 160), np.float32)})[0][0, -1]
    for cpu, choice in zip(("Opteron_G1", "SandyBridge", "Haswell"), choices, strict=True):
        chosen, status, last = execute("qemu-x86_64", "-cpu", cpu, tmp_path / "program").split()
        assert (chosen, int(status)) == (choice, -4 if choice == "none" else 0)
        assert float(last) == pytest.approx(0 if choice == "none" else expected, rel=1e-4)


@pytest.mark.tools
@pytest.mark.x86_64
def test_a_target_file_whose_name_is_awkward_and_its_program(tmp_path):
    require("qemu-x86_64")
    (tmp_path / "mine.yaml").write_text(target_text("x86-64-v3").replace("name: x86-64-v3", 'name: "my \\"best\\" */"'))
    tw.compile(adder(1, 2), [tmp_path / "mine.yaml", "x86-64"], name="net").save(tmp_path / "out", "bin")
    assert {"net.my-best.s", "net.x86-64.s"} <= contents(tmp_path / "out").keys()
    script = 'qemu-x86_64 -cpu Opteron_G1 "$0" </dev/null | od -An -f'
    assert execute("sh", "-c", script, tmp_path / "out/net.elf").split() == ["1", "2"]
