import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.gpu.checks import TARGETS, build, normal, onnx_model, opcodes, product
from tests.harness import source_of
from tests.random_graphs.case import model_of
from tests.random_graphs.generator import BATCH, generate
from tilewright.codegen.project import library_headers
from tilewright.core.functions import FUNCTIONS
from tilewright.hardware.load import target_text
from tilewright.toolchain import cuda
from tilewright.toolchain.cuda import DeviceModel, build_for_device, device_capability, find_nvcc

pytestmark = pytest.mark.tools


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "float_mode", "arithmetic"),
    [
        (np.float32, "fast", "FFMA"),
        (np.float16, "fast", "HMMA.16816.F32"),
        (np.float32, "fastest", "HMMA.1688.F32.TF32"),
    ],
)
def test_a_large_product_has_the_instructions_it_should_and_no_local_memory(
    target, dtype, float_mode, arithmetic, tmp_path
):
    found = opcodes(tw.compile(product(4096, 4096, 4096, dtype), target, float_mode=float_mode), tmp_path)
    assert found.count(arithmetic) >= 32
    assert any(x.startswith("LDGSTS") and "128" in x for x in found)
    assert not any(x.startswith(("STG.E.U16", "LDL", "STL")) for x in found)


@pytest.mark.parametrize(("target", "first"), [(TARGETS[0], 30), (TARGETS[1], 150)])
def test_random_graphs_build_without_warnings_or_spills(target, first):
    assert build(tw.compile(model_of(*map(generate, range(first, first + BATCH))), target))


ROUTINES = """
__global__ void routines(float* x, int32_t* i, int64_t* n) {
  tw::pool_regions<tw::Pooling::mean>(x, x, n, x, *i, *i, *i, *i, *i, *i, *i);
  tw::suppress_boxes(x, x, n, x, x, n, n, i, *i, *i, *i, *i);
  tw::walk_forest<tw::Vote::add, 1>(x, i, i, i, i, x, x, i, *i, *i, *i, *i, *i, *i);
  tw::couple_classes(x, x, *i, *i);
}
"""


def test_a_kernel_can_call_the_librarys_functions_on_floats_and_its_routines():
    functions = [x for x in FUNCTIONS.values() if "f" in x.kinds and not x.symbol and not x.settings]
    headers = sorted({"detection.h", "forest.h", "coupling.h", *(x.header for x in functions)})
    text = "".join(f'#include "tilewright/{x}"\n' for x in ("gpu_library.h", *headers, "gpu.h")) + ROUTINES
    for kind, own in (("float", functions), ("double", [x for x in functions if x.header == "libm.h"])):
        calls = "".join(f"  *x = tw::{x.name}({', '.join(['*x'] * x.arity)});\n" for x in own)
        text += f"__global__ void functions({kind}* x) {{\n{calls}}}\n"
    model = layer()
    model.project = replace(
        model.project, files={**library_headers({"gpu_library.h", "gpu.h", *headers}), "net.cu": text.encode()}
    )
    assert build(model)


def layer():
    return tw.compile(
        onnx_model("g (float[8,40] x) => (float[8,36] y) { y = MatMul(x, w) }", w=normal(40, 36)),
        TARGETS[0],
        name="net",
    )


def test_the_cmake_project_builds_beside_another_and_its_example_reports_what_cuda_says(tmp_path):
    (model := layer()).save(tmp_path / "the model")
    tw.compile(product(4, 4, 4), "generic", name="beside").save(tmp_path / "the model")
    nvcc = find_nvcc(model.options.target).command[0]
    subprocess.run(
        ["cmake", "-S", "the model", "-B", "build", f"-DCMAKE_CUDA_COMPILER={nvcc}"], cwd=tmp_path, check=True
    )
    subprocess.run(["cmake", "--build", "build"], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "build" / "net_example"], capture_output=True, text=True)
    has_gpu = isinstance(device_capability(), int)
    assert done.returncode == 0 if has_gpu else "the run failed with status -10" in done.stderr


def test_a_run_is_captured_and_timed_by_the_rules_of_cudas_runtime(monkeypatch, tmp_path):
    monkeypatch.delenv("TILEWRIGHT_EMULATE")
    monkeypatch.setattr(cuda, "device_capability", lambda: 90)
    flags = f"toolchain: {{extra_flags: [-include, '{Path(__file__).with_name('mock_runtime.h')}']}}"
    (tmp_path / "mock.yaml").write_text(target_text("cuda-sm90").replace("toolchain: {}", flags))
    text = "g (float[9,4] a, int64[3] i) => (float[3,4] y) { s = Mul(a, w)  p = Softmax(s)  y = Gather(p, i) }"
    model = tw.compile(onnx_model(text, w=normal(4)), tmp_path / "mock.yaml")
    launches = source_of(model).count("queue.launch(")
    measured = model.profile({"a": normal(9, 4), "i": np.arange(3)}, seconds=0.1)
    assert launches > 1 and measured["seconds"] == measured["fastest_seconds"] == pytest.approx(launches / 1000)
    assert measured["runs"] == pytest.approx(100 / launches, abs=1)


def test_the_library_for_the_device_runs_or_gives_cudas_error(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_EMULATE")
    model, inputs = layer(), {"x": normal(8, 40)}
    if model.emulated:
        with pytest.raises(tw.TilewrightError, match=r"CUDA error \d+: "):
            DeviceModel(model.project, build_for_device(model.project, model.options.target), (), None).run(
                [inputs["x"]]
            )
    else:
        np.testing.assert_allclose(model.run(inputs)["y"], model.evaluate(inputs)["y"], atol=1e-4)
