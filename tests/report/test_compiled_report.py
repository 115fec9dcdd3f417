"""The reports that `compile` writes for a real model."""

import json
import re

import pytest

import tilewright as tw
from tests.project.support import DIGITS, ROOT
from tests.report.browser import evaluate


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    tw.compile(DIGITS).save(folder)
    return folder


def keys(value):
    if isinstance(value, list):
        return set().union(*map(keys, value))
    return set(value) | keys(list(value.values())) if isinstance(value, dict) else set()


def test_the_manual_describes_every_key(project):
    quoted = " ".join(re.findall("`([^`\n]+)`", (ROOT / "docs" / "report.md").read_text(encoding="utf-8")))
    assert keys(json.loads((project / "report.json").read_text())) - set(re.findall(r"\w+", quoted)) == set()


def test_multiply_adds_are_those_of_the_model_as_written(project):
    assert json.loads((project / "report.json").read_text())["macs"] == 8 * 8 * 9 * (16 + 16 * 32) + 512 * 10


def test_each_layer_leads_to_its_code_and_its_nodes(project, tmp_path):
    script = """return $$("#layers tbody a").map((link) => {
        link.click();
        const origin = $(link.getAttribute("href"));
        const nodes = Array.from(origin.querySelectorAll("li"), (item) => item.innerText);
        return [nodes, origin.closest("details").querySelector("pre").innerText];
    });"""
    layers = evaluate((project / "report.html").read_text(encoding="utf-8"), script, tmp_path)
    source = (project / "digits.cpp").read_text()
    assert all("TW_LAYER void" in code and code in source for _, code in layers)
    nodes = {node for nodes, _ in layers for node in nodes}
    assert {"Conv conv1", "Relu relu1", "Conv conv2", "MaxPool pool", "Gemm fc", "Softmax softmax"} <= nodes
