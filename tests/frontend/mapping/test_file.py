import json
from pathlib import Path

import numpy as np
import pytest

from tilewright.choose.mapper.build import build
from tilewright.core.documents import parse_document
from tilewright.frontend.mapping.file import format_mapping, read_contents
from tilewright.frontend.study import read_study
from tilewright.hardware.machine import Machine
from tilewright.tree.interpreter import run_function

EXAMPLES = Path(__file__).parents[3] / "examples/mappings"
FUSED = (EXAMPLES / "fused.yaml").read_text()


def line_of(text):
    return next(number for number, line in enumerate(FUSED.splitlines(), 1) if text in line)


@pytest.mark.parametrize("name", ["unfused", "fused", "pipelined"])
def test_a_mapping_round_trips(name):
    study = read_study([EXAMPLES / f"{name}.yaml"])
    text = format_mapping(study.mapping, "eyeriss", study.workload_section)
    again = read_contents(parse_document(text, "again.yaml"))
    assert again.mapping == study.mapping
    assert format_mapping(again.mapping, again.target, again.workload_section) == text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{temporal: DRAM", "{temporl: DRAM", "Did you mean 'temporal'"),
        ("temporal: DRAM", "temporal: DRAN", "Did you mean 'DRAM'"),
        ("op: project", "op: projet", "Did you mean 'project'"),
        ("scope: sequential", "scope: sequental", "Did you mean 'sequential'"),
        ("m: by 48", "mm: by 48", "Did you mean 'm'"),
        ("m: by 48", "m: 0", "'0' is not a factor"),
        ("exp(C", "expp(C", "Did you mean 'exp'"),
        ("A[m, k]", "A[m * m, k]", "not a sum of dimensions"),
        ("A[m, k]", "A[m - 1, k]", "can be negative"),
        ("exp(C[m, l])", "__import__('os').getcwd()", "is not a number, an element"),
        ("E[m, n] +=", "E[m, n] =", "To sum over a dimension"),
        ("k: 4, m: 4", "k: 3, m: 4", "over k cover 24 iterations and product has 32: 8 too few"),
        ("k: 4, m: 4", "k: 5, m: 4", "over k cover 40 iterations and product has 32: 8 too many"),
        ("l: by 56}", "l: by 56, k: 2}", "breaks the dependence of exp on C_1"),
        ("l: by 56}", "l: by 56, k: by 8}", "breaks the dependence of exp on C_1"),
        ("scope: sequential", "scope: parallel", "breaks the dependence of exp on C_1"),
        (
            "scope: sequential",
            "scope: pipelined",
            "at once on 480 spatial units under global_buffer, which feeds 168: 312",
        ),
        ("x: {n: 12}, y: {m: 12}", "y: {n: 12, m: 12}", "need 144 units and there are 12: 132 too many"),
        ("{temporal: weight_spad, loops: {l: 8}}", "{temporal: DRAM, loops: {l: 8}}", "inside one of global_buffer"),
        ("version: 1", "version: 7", "has version 7"),
    ],
)
def test_a_mistake_names_its_line(old, new, message, tmp_path, cli):
    (tmp_path / "bad.yaml").write_text(FUSED.replace(old, new, 1))
    status, output, errors = cli("simulate", tmp_path / "bad.yaml")
    assert (status, output) == (2, "")
    assert f"bad.yaml:{line_of(old)}: " in errors
    assert message in errors


def test_capacity_order_and_missing_statements_are_checked(tmp_path, cli):
    def errors(text):
        (tmp_path / "bad.yaml").write_text(text)
        return cli("simulate", tmp_path / "bad.yaml")[2]

    wide = FUSED.replace("k: 4, m: 4", "k: 2, m: 4").replace("{k: 8}", "{k: 16}")
    assert "input_spad is exceeded by 4 words: its tiles need 16 (A 16) and it has 12" in errors(wide)
    head, first, second, third = FUSED.split("      - nest:\n")
    assert "runs before product" in errors("      - nest:\n".join([head, second, first, third]))
    assert "does not cover exp" in errors("      - nest:\n".join([head, first, third]))


def test_a_file_saved_on_windows_reads_the_same(tmp_path, cli):
    text = FUSED.replace("scope: sequential", "Scope: Sequential").replace("DRAM,", "dram,").replace("\n", "\r\n")
    (tmp_path / "fused.yaml").write_bytes(text.encode("utf-8-sig"))
    assert cli("simulate", tmp_path / "fused.yaml", "--json") == cli("simulate", EXAMPLES / "fused.yaml", "--json")


def test_softmax_recomputes_its_rows_when_their_columns_are_shared(tmp_path):
    (tmp_path / "softmax.yaml").write_text("""
        version: 1
        target: gpu
        workload:
          dimensions: {m: 5, l: 7}
          statements:
            - D[m] max= C[m, l]
            - F[m, l] = exp(C[m, l] - D[m])
            - G[m] += F[m, l]
            - P[m, l] = F[m, l] / G[m]
        mapping:
          - {temporal: DRAM, loops: {m: by 2, l: by 4}}
          - scope: shared
            children:
              - nest: [{temporal: shared, loops: {m: 2, l: 7}}, {op: D}]
              - nest: [{temporal: shared, loops: {m: 2, l: 7}}, {op: F}]
              - nest: [{temporal: shared, loops: {m: 2, l: 7}, permutation: [l, m]}, {op: G}]
              - nest: [{temporal: shared, loops: {m: 2, l: 4}}, {op: P}]
    """)
    study, scores = read_study([tmp_path / "softmax.yaml"]), np.random.default_rng(0).normal(size=(5, 7))
    function = build(study.workload, study.mapping, Machine.of(study.target)).function
    expected = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    np.testing.assert_allclose(run_function(function, {"C": scores})["P"], expected, rtol=1e-5)


@pytest.mark.parametrize(("kind", "key"), [("target", "memories"), ("mapping", "workload")])
def test_the_schemas_for_editors_are_current(kind, key, cli):
    status, output, _ = cli("targets", "--schema", kind)
    schema = json.loads(output)
    assert status == 0 and key in schema["properties"] and schema["additionalProperties"] is False
    assert schema == json.loads((EXAMPLES.parents[1] / f"docs/schemas/{kind}.json").read_text())
