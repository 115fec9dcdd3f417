import json

import pytest

MACROS = [f"--dim={name}" for name in ("B=1", "H=4", "M=128", "L=128", "N=64", "A=64")]


def run(cli, *arguments):
    status, output, errors = cli(*arguments, "--json")
    assert status == 0, errors
    return json.loads(output)


def main_traffic(report):
    return next(iter(report["levels"].values()))["moved_bytes"]


def test_tileflows_own_pipeline_is_matched(data, cli):
    report = run(cli, "simulate", *(data / "tileflow/2mm-pipeline").glob("*/*.yaml"))
    tensors = report["levels"]["MainMemory"]["tensors"]
    assert [tensors[name]["reads"] for name in ("A", "B", "D", "C", "exp")] == [2**20, 2**21, 2**21, 0, 0]
    assert report["cycles"] == pytest.approx(3178496, rel=0.005)
    assert report["energy_pj"] is None


@pytest.mark.parametrize(
    "patterns",
    [
        "gemm-tutorial/**/*.yaml",
        "attention-tutorial/*/*.yaml",
        "conv-chain/fused-layer.yaml",
        "attention-softmax/edge.yaml attention-softmax/attention-nofuse.yaml",
        "attention-softmax/edge.yaml attention-softmax/attention-fused.yaml",
        *(
            f"conv-chain/m*o.yaml conv-chain/prob/* conv-chain/arch/cloud.yaml conv-chain/map/{name}.yaml"
            for name in ("fused-layer", "isos", "naive", "pipeline", "tileflow")
        ),
        *(
            f"attention-dataflows/prob/* attention-dataflows/arch/edge.yaml attention-dataflows/map/{name}.yaml"
            for name in ("chimera", "flash-attention", "flat", "fuse-L0", "no-fuse", "pipeline", "tileflow")
        ),
    ],
    ids=lambda patterns: patterns.split()[-1],
)
def test_every_template_is_solved(patterns, data, cli):
    paths = [path for pattern in patterns.split() for path in (data / "tileflow").glob(pattern)]
    report = run(cli, "map", *paths, "--effort", 0.2, *(MACROS if "dataflows" in patterns else ()))
    assert report["lower_bound_cycles"] <= report["cycles"]
    assert report["candidates"] > 0


def test_the_single_product_on_the_rtl_design_is_costed(data, cli):
    paths = [data / f"tileflow/rtl-fused-2mm/{name}.yaml" for name in ("arch/arch", "prob/prob-gemm", "map/map-gemm")]
    report = run(cli, "simulate", *paths, *(f"--dim={name}" for name in ("M=64", "N=32", "K=48", "SX=16", "SY=16")))
    assert report["computes"] == 64 * 32 * 48 and report["cycles"] >= 64 * 32 * 48 / 256


def test_the_two_refusals(data, cli):
    folder = data / "tileflow/conv-chain"
    paths = [folder / name for name in ("macro.yaml", "prob/prob.yaml", "arch/edge.yaml", "map/naive.yaml")]
    status, _, errors = cli("map", *paths, "--effort", 0.2)
    # No loop outside L1 cuts the 192 x 64 x 3 x 3 weights, and L1 has 128 KiB.
    assert status == 2 and "X 110,592" in errors and "it has 65,536" in errors
    folder = data / "tileflow/attention-dataflows"
    paths = [folder / name for name in ("prob/attention.yaml", "arch/edge.yaml", "map/fuse-L0-pipeline.yaml")]
    status, _, errors = cli("simulate", *paths, *MACROS)
    assert status == 2 and "over A cover 1 iterations and ProduceC has 64" in errors
    assert run(cli, "simulate", *paths, *MACROS[:4], "--dim=N=1", "--dim=A=1")["computes"] == 2 * 4 * 128 * 128


def test_attention_is_mapped_at_least_as_well_as_by_tileflow(data, cli, tmp_path):
    folder = data / "tileflow/attention-softmax"
    problem = tmp_path / "problem.yaml"
    problem.write_text((folder / "attention-fused.yaml").read_text().partition("\nmapping:")[0])
    theirs = run(cli, "simulate", problem, folder / "edge.yaml", folder / "result/attention-fused.mapping.txt")
    ours = run(cli, "map", problem, folder / "edge.yaml", "-o", tmp_path / "found.yaml", "--effort", 0.3)
    assert theirs["cycles"] == pytest.approx(2490368, rel=0.05)
    assert ours["cycles"] <= theirs["cycles"] and len(ours["groups"]) == 1
    again = run(cli, "simulate", tmp_path / "found.yaml", folder / "edge.yaml", problem)
    assert again == {key: ours[key] for key in again}


def test_the_fused_convolutions_move_less_than_any_unfused_ones(data, cli):
    folder = data / "tileflow/conv-chain"
    report = run(cli, "map", *(folder / name for name in ("macro.yaml", "prob/prob.yaml", "arch/edge.yaml")))
    # Unfused, each tensor crosses main memory at least once, and the one between the layers twice.
    words = 64 * 114 * 114 + 192 * 64 * 9 + 2 * 192 * 112 * 112 + 128 * 192 + 128 * 112 * 112
    assert main_traffic(report) < 2 * words


def test_map_keeps_timeloops_constraints_and_matches_its_mapper(data, cli):
    case = data / "timeloop/v4/06-convlayer-eyeriss"
    paths = [case / name for name in ("eyeriss_like.yaml", "VGG02_layer5.yaml", "timeloop-mapper.ERT.yaml")]
    report = run(cli, "map", *paths)
    assert report["cycles"] == json.loads((case / "expected.json").read_text())["cycles"]
    assert set(report["levels"]["shared_glb"]["tensors"]) == {"Inputs", "Outputs"}
    arrays = {node["spatial"]: node for node in report["mapping"] if "spatial" in node}
    assert set(arrays["inter_PE_column_spatial"]["x"]) <= {"Q", "M"}
    assert set(arrays["inter_PE_spatial"]["y"]) <= {"S", "C", "M"}


def test_the_expanded_copy_may_repeat_a_mapping_but_not_contradict_it(data, cli):
    case, other = (data / f"timeloop/v4/04-conv1d_oc-3levelspatial-{name}" for name in ("cp", "kp"))
    expanded = case / "parsed-processed-input.yaml"
    assert run(cli, "simulate", expanded, *case.glob("*.map.yaml")) == run(cli, "simulate", expanded)
    assert "'mapping' is given twice" in cli("simulate", expanded, *other.glob("*.map.yaml"))[2]
    assert "'architecture' is given twice" in cli("simulate", expanded, *case.glob("*.arch.yaml"))[2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("depth: 64", "dept: 64", "Did you mean 'depth'"),
        ("target: RegisterFile", "target: RegisterFil", "Did you mean 'RegisterFile'"),
        ("type: spatial", "type: spatail", "Did you mean 'spatial'"),
        ("permutation: RPKC", "permutaton: RPKC", "Did you mean 'permutation'"),
        ("permutation: RPKC", "permutation: RPKZ", "no dimension named 'Z'"),
        ("data-spaces:", "data-space:", "Did you mean 'data_spaces'"),
        ("mapping:", "maping:", "Did you mean 'mapping'"),
        ("K=32", "K=16", "cover 16 iterations"),
        ("depth: 64", "depth: 8", "exceeded by 25 words"),
        ("[0..15]", "[0..7]", "need 16 units and there are 8"),
    ],
)
def test_a_mistake_is_located(old, new, message, data, cli, tmp_path):
    for path in (data / "timeloop/v3/04-conv1d_oc-3levelspatial-cp").glob("*.yaml"):
        (tmp_path / path.name).write_text(path.read_text().replace(old, new))
    status, _, errors = cli("simulate", *tmp_path.iterdir())
    assert status == 2 and message in errors and ".yaml:" in errors


def test_a_last_pass_may_be_short(data, cli, tmp_path):
    case = data / "timeloop/v4/01-conv1d-2level-ws"
    (tmp_path / "map.yaml").write_text(
        "mapping:\n- {target: MainMemory, type: temporal, factors: P=3}\n"
        "- {target: Buffer, type: temporal, factors: 'P=6,4 R=3'}\n"
    )
    report = run(cli, "simulate", case / "2level.arch.yaml", case / "conv1d.prob.yaml", tmp_path / "map.yaml")
    inputs = report["levels"]["Buffer"]["tensors"]["Inputs"]
    assert (report["cycles"], inputs["fills"], inputs["utilized_capacity"]) == (48, 18, 8)
