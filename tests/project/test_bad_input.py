"""Bad input at the command line: one message, exit status 2, and nothing written."""

import os
import subprocess

import numpy as np
import onnx
import pytest

from tests.project.support import COMMAND, DIGITS, ROOT, digit, environment


def model(body):
    header = '<ir_version: 8, opset_import: ["" : 17, "acme" : 1]> g (float[2, 3] x, float[4, 5] w) => (float[?, ?] y)'
    return onnx.parser.parse_model(f"{header} {{ {body} }}").SerializeToString()


@pytest.fixture
def refusal(cli, tmp_path, monkeypatch):
    """Gives the message of a command that must be refused."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        before = sorted(tmp_path.rglob("*"))
        status, output, errors = cli(*arguments)
        assert (status, output) == (2, ""), errors
        assert sorted(tmp_path.rglob("*")) == before
        return errors

    return run


FILES = {
    "missing": (None, ["net.onnx"]),
    "empty": (b"", ["net.onnx", "empty"]),
    "truncated": (DIGITS.read_bytes()[:20_000], ["net.onnx"]),
    "a web page": (b"<!DOCTYPE html><title>Sign in</title>", ["net.onnx"]),
    "a Git LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", ["net.onnx", "LFS"]),
    "unknown operators": (model("[a] t = acme.Warp (x) [b] y = acme.Weft (t)"), ["'a'", "Warp", "'b'", "Weft"]),
    "mismatched shapes": (model("[product] y = MatMul (x, w)"), ["product", "2x3", "4x5"]),
    "a cycle": (model("[a] t = Add (x, y) [b] y = Relu (t)"), ["cycle"]),
}


@pytest.mark.parametrize(("data", "words"), FILES.values(), ids=FILES)
def test_compile_refuses_a_bad_model(data, words, refusal, tmp_path):
    if data is not None:
        (tmp_path / "net.onnx").write_bytes(data)
    message = refusal("compile", "net.onnx", "-o", "new/out")
    assert all(word in message for word in words), message


INPUTS = {
    "another name": ({"imgae": digit()["image"], "extra": np.zeros(1)}, ["image"]),
    "another shape": ({"image": np.zeros((1, 1, 9, 8), np.float32)}, ["image", "1x9x8"]),
    "text": ({"image": np.full((1, 1, 8, 8), "a")}, ["image"]),
    "pickled objects": ({"image": np.full((1, 1, 8, 8), None)}, ["in.npz"]),
}


@pytest.mark.parametrize(("arrays", "words"), INPUTS.values(), ids=INPUTS)
def test_run_refuses_a_wrong_input(arrays, words, refusal, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    message = refusal("run", DIGITS, "--input", "in.npz", "--output", "out.npz")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("option", "value", "word"),
    [
        ("--target", "genric", "generic"),
        ("--shape", "imag=1x1x8x8", "image"),
        ("--dim", "batch=-1", "batch"),
        ("--threads", "0", "threads"),
    ],
)
def test_compile_refuses_a_bad_option(option, value, word, refusal):
    assert word in refusal("compile", DIGITS, "-o", "out", option, value)


@pytest.mark.parametrize(
    "command",
    [
        "run net.onnx --input image=mine --output mine",
        "bench net.onnx --target mine --html mine",
        "simulate mine --html ./mine",
        "picture mine:f -o mine",
    ],
)
def test_no_command_overwrites_its_own_input(command, refusal, tmp_path):
    (tmp_path / "mine").write_text("mine")
    assert "one of the inputs" in refusal(*command.split())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_results_that_cannot_be_printed():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE, env=environment())
    assert done.returncode == 2 and b"No space" in done.stderr and b"Traceback" not in done.stderr


def test_run_without_inputs_names_the_option(refusal):
    assert "--input" in refusal("run", DIGITS)


def test_a_parameter_to_vary_with_a_thousand_parts(refusal):
    vary = f"--vary=global_buffer{'.x' * 1000}=1"
    assert "no parameter" in refusal("explore", ROOT / "examples/mappings/fused.yaml", vary)
