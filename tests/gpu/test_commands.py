import onnx
import pytest

import tilewright as tw
from tests.gpu.checks import normal, onnx_model, product
from tilewright.hardware.load import load_target, target_text
from tilewright.toolchain import cuda


@pytest.fixture
def path(tmp_path):
    onnx.save(product(40, 40, 40), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_compile_writes_a_project_and_validate_says_that_it_emulates(cli, path):
    assert cli("compile", path, "--target", "cuda-sm80", "-o", path.parent / "out")[0] == 0
    assert {"net.cu", "net.h", "main.cpp", "CMakeLists.txt", "report.html"} <= {
        x.name for x in (path.parent / "out").iterdir()
    }
    status, out, err = cli("validate", path, "--target", "cuda-sm80")
    assert status == 0 and "emulated on the processor" in out + err


def test_loaded_weights_replace_those_on_the_device(tmp_path):
    model = tw.compile(
        onnx_model("g (float[40] x) => (float[40] y) { y = Mul(x, w) }", w=normal(40)), "cuda-sm80", name="net"
    )
    before = model.run({"x": normal(40)})["y"], model.device()
    model.save(tmp_path)
    model.load_weights(tmp_path / "net_weights.bin")
    assert (model.run({"x": normal(40)})["y"] == before[0]).all() and model.device() is not before[1]


def test_bench_never_times_the_emulator(cli, path):
    status, _, err = cli("bench", path, "--target", "cuda-sm80")
    assert status and "there is no GPU to time the code on" in err


@pytest.mark.parametrize(
    "option", [("--threads", 2), ("--max-ram", 100000), ("--weights", "int8"), ("--link-weights",)]
)
def test_options_for_processors_are_refused_by_name(cli, path, option):
    status, _, err = cli("compile", path, "--target", "cuda-sm80", "-o", path.parent / "out", *option)
    assert status and f"{option[0]} does not apply to the GPU" in err


def test_an_operator_without_a_form_is_named():
    source = onnx_model("g (float[4] x) => (float[4] y) { [noise] y = RandomNormalLike(x) }")
    with pytest.raises(tw.TilewrightError, match=r"noise.*draws random numbers has no form for a GPU"):
        tw.compile(source, "cuda-sm80")


@pytest.mark.tools
@pytest.mark.parametrize(("driver", "is_systems"), [(0, False), (13000, False), (12080, True)])
def test_the_systems_compiler_is_taken_if_the_driver_is_too_old_for_the_extras(
    monkeypatch, tmp_path, driver, is_systems
):
    (tmp_path / "nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    assert (cuda.find_nvcc(load_target("cuda-sm80")).command[0] == str(tmp_path / "nvcc")) == is_systems


def test_a_missing_compiler_is_named(cli, path):
    target = path.with_name("mine.yaml")
    target.write_text(target_text("cuda-sm80").replace("toolchain: {}", "toolchain: {compiler: [absent-nvcc]}"))
    status, _, err = cli("compile", path, "--target", target, "-o", path.parent / "out", "--emit", "asm")
    assert status and "NVIDIA's compiler absent-nvcc was not found" in err
