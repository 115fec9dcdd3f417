"""Timeloop's files in the forms in which they are published. The expected counts are worked out by hand."""

import json

import pytest

SHAPE = """
  shape:
    name: matvec
    dimensions: [I, J]
    data-spaces:
      - {name: Mat, projection: [[[I]], [[J]]]}
      - {name: Vec, projection: [[[J]]]}
      - {name: Res, projection: [[[I]]], read-write: true}
"""
STORE = "{name: Store, class: SRAM, attributes: {depth: 256, width: 8, datawidth: 8}}"
UNIT = "{name: Unit, class: intmac, attributes: {datawidth: 8}}"
MAPPING = "mapping:\n  - {target: Store, type: temporal, factors: I=8 J=4, permutation: JI}\n"


def architecture(*components):
    return f"architecture:\n  version: 0.3\n  subtree: [{{name: chip, local: [{', '.join(components)}]}}]\n"


def problem(instance="I: 8, J: 4"):
    return f"problem:{SHAPE}  instance: {{{instance}}}\n"


def counts(result, level="Store", action="reads"):
    return {name: cost[action] for name, cost in result["levels"][level]["tensors"].items()}


@pytest.fixture
def run(cli, tmp_path):
    """Writes the files and gives the first to the command."""

    def run(files, *options, command="simulate"):
        files = {"study.yaml": files} if isinstance(files, str) else files
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        status, printed, errors = cli(command, tmp_path / next(iter(files)), "--json", *options)
        assert status in (0, 2)
        return " ".join(errors.split()) if status else json.loads(printed)

    return run


def is_the_plain_result(result):
    return (result["cycles"], counts(result)) == (32, {"Mat": 32, "Vec": 32, "Res": 24})


def test_attributes_for_other_tools_and_expressions_are_read(run):
    attributes = "metadata_storage_depth: 64, metadata_storage_width: 4, rows: 200, depth: '2 ** ceil(log2(rows))'"
    store, unit = STORE.replace("depth: 256", attributes), UNIT.replace("8", "8, dac_datawidth: 1")
    result = run(architecture(store, unit) + MAPPING + problem())
    assert is_the_plain_result(result) and result["levels"]["Store"]["size_bytes"] == 256


def test_storage_may_follow_the_arithmetic(run):
    latch = "{name: Latch, class: regfile, attributes: {depth: 1, width: 8, datawidth: 8}}"
    mapping = MAPPING.replace("JI", "IJ") + "  - {target: Latch, type: bypass, keep: [Vec], bypass: [Mat, Res]}\n"
    result = run(architecture(STORE, UNIT, latch, "{name: Converter, class: ADC}") + mapping + problem())
    assert (result["cycles"], counts(result)["Vec"]) == (32, 4)
    assert (counts(result, "Latch", "fills"), counts(result, "Latch")) == ({"Vec": 4}, {"Vec": 32})


def test_areas_are_those_of_the_table(run):
    areas = "ART: {tables: [{name: chip.Store, area: 3000}, {name: 'chip.Unit[0..3]', area: 250}]}\n"
    result = run(architecture(STORE, UNIT.replace("Unit", "'Unit[0..3]'")) + MAPPING + problem() + areas)
    assert result["area_mm2"] == pytest.approx(0.004)


def test_gating_saves_energy_and_no_time(run):
    rest = """
sparse_optimizations:
  targets:
    - name: Store
      action-optimization:
        - type: gating
          options: [{target: Vec, condition-on: [Mat]}, {target: Res, condition-on: [Mat]}]
    - {name: Unit, compute-optimization: [{type: gating}]}
ERT:
  tables:
    - {name: chip.Store, actions: [{name: read, energy: 1}, {name: write, energy: 1}, {name: gated_read, energy: 0}]}
    - {name: chip.Unit, actions: [{name: mac_random, energy: 10}, {name: mac_gated, energy: 0}]}
"""
    instance = "I: 8, J: 4, densities: {Mat: {distribution: fixed-structured, density: 0.25}}"
    result = run(architecture(STORE, UNIT) + MAPPING + problem(instance) + rest)
    assert [result[key] for key in ("computes", "gated_computes", "cycles", "energy_pj")] == [8, 24, 32, 134]
    assert counts(result) == {"Mat": 32, "Vec": 8, "Res": 6} and counts(result, action="updates")["Res"] == 8


LANES = f"""
architecture:
  version: 0.4
  nodes:
    - !Component {STORE}
    - !Container {{name: Lane, spatial: {{meshX: 4}}}}
    - !Component {UNIT}
mapping:
  - {{target: Store, type: temporal, factors: I=4 J=3, permutation: IJ}}
  - {{target: Lane, type: spatial, factors: I=4 J=1, permutation: IJ, split: 1}}
""" + problem("I: 16, J: 3")


def test_a_unit_takes_what_its_neighbour_had(run):
    assert counts(run(LANES))["Vec"] == 3
    assert counts(run(LANES.replace("split: 1", "split: 1, no_link_transfer: [Vec]")))["Vec"] == 12
    assert counts(run(LANES, "--counting", "exact"))["Vec"] == 12


@pytest.mark.parametrize(("extent", "cycles"), [(3, 8), (6, 16)])
def test_a_constraint_may_exceed_an_extent(run, extent, cycles):
    registers = "{name: 'Reg[0..3]', class: regfile, attributes: {depth: 4, width: 8, datawidth: 8}}"
    constraints = "mapspace_constraints: {targets: [{target: Store, type: spatial, factors: J=4 I=1}]}\n"
    files = architecture(STORE, registers, UNIT.replace("Unit", "'Unit[0..3]'")) + constraints + problem("I: 8, J: 3")
    result = run(files, "--dim", f"J={extent}", command="map")
    assert (result["cycles"], result["utilization"]) == (cycles, 0.75)


def test_each_branch_of_a_parallel_group_keeps_only_its_own(run):
    def branch(name):
        return f"!Component {{name: {name}Reg, class: regfile, constraints: {{dataspace: {{keep: [{name}]}}}}}}"

    nodes = f"!Component {STORE}, !Parallel {{nodes: [{branch('Vec')}, {branch('Res')}]}}, !Component {UNIT}"
    result = run(f"architecture: {{version: 0.4, nodes: [{nodes}]}}\n" + MAPPING + problem())
    assert [set(counts(result, level)) - {"Mat"} for level in ("VecReg", "ResReg")] == [{"Vec"}, {"Res"}]


BASE = f"base_ignore: &base{SHAPE}  instance: {{I: 1, J: 4}}\n"
LAYER = "{{include_text('../base.yaml')}}\nproblem:\n  <<<: *base\n  instance: {I: 8}\n"
MACHINE = architecture(STORE, UNIT) + MAPPING


def test_an_included_problem_is_merged_at_every_depth(run):
    assert is_the_plain_result(run({"net/layer.yaml": LAYER + MACHINE, "base.yaml": BASE}))


def test_an_error_names_the_line_of_the_file_that_has_it(run):
    files = {"net/layer.yaml": LAYER + MACHINE, "base.yaml": BASE}
    assert "base.yaml:7:" in run(files | {"base.yaml": BASE.replace("Vec, projection: [[[J", "Vec, projection: [[[Q")})
    assert "layer.yaml:4:" in run(files | {"net/layer.yaml": LAYER.replace("I: 8", "I: -8") + MACHINE})


TOP = """{{add_to_path(cwd() ~ '/designs')}}
{% set layer = layer | default('net/layer.yaml') %}
problem: {{include(layer, 'problem')}}
architecture: {{include(design ~ '.yaml', 'architecture')}}
components: {classes: {{include_all('designs/*.yaml', 'mapping')}} }
{% if path_exists('absent.yaml') %}nonsense: 1{% endif %}
mapping:
{% for level in ['Store'] %}
  - {target: {{level}}, type: temporal, factors: I={{2 ** 3}} J=4, permutation: JI}
{% endfor %}
"""


def test_a_template_gathers_a_whole_study(run):
    files = {"top.yaml.jinja2": TOP, "net/layer.yaml": LAYER, "base.yaml": BASE, "designs/small.yaml": MACHINE}
    assert is_the_plain_result(run(files, "-D", "design=small"))
    assert "top.yaml.jinja2:4:" in (errors := run(files)) and "-D" in errors


def test_a_tag_includes_a_file(run):
    shape = "\n".join(line[4:] for line in SHAPE.splitlines()[2:])
    study = MACHINE + "problem:\n  shape: !include shape.yaml\n  instance: {I: 8, J: 4}\n"
    assert is_the_plain_result(run({"study.yaml": study, "shape.yaml": shape}))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{include_text('notes.txt')}}", "not a YAML file"),
        ("{{include_text('link.yaml')}}", "not a YAML file"),
        ("{{include_text('absent.yaml')}}", "no file 'absent.yaml'"),
        ("{{include_text('study.yaml')}}", "includes itself"),
        ("{{cwd.__globals__}}", "safe"),
        ("{{'a'.ljust(10 ** 10)}}", "safe"),
        ("{{'a' * 10 ** 10}}", "only for numbers"),
        ("{{9 ** (9 ** 9)}}", "limit"),
        ("{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}", "limit"),
        ("{% set a = 'ab' %}" + "{% set a = a ~ a %}" * 40, "limit"),
        ("{% macro m() %}{{m()}}{% endmacro %}{{m()}}", "recursion"),
        ("{% if %}", "not a valid template"),
    ],
)
def test_a_template_is_confined(run, tmp_path, template, message):
    (tmp_path / "link.yaml").symlink_to(tmp_path / "notes.txt")
    errors = run({"study.yaml": "# A study\n" + template, "notes.txt": "private: words"})
    assert message in errors and "study.yaml:2:" in errors and "private" not in errors
