import json
import math
import random
import re

import pytest

from tests.project.support import ROOT
from tests.report.browser import evaluate
from tilewright.report import numbers
from tilewright.report.html import render_page


def made_up(layers, name="layer{}".format):
    """A report with every field, for a chain of layers, with the C++ and the tree of each of its functions."""
    chance = random.Random(0)
    rows, buffers = [], []
    for index in range(layers):
        macs, traffic = int(10 ** chance.uniform(4, 8)), int(10 ** chance.uniform(4, 6))
        compute, copy = macs // chance.randint(16, 60), traffic // 8
        predicted = {"compute_cycles": compute, "copy_cycles": copy, "cycles": max(compute, copy) + copy // 4}
        rows.append(
            {
                "name": name(index),
                "function": name(index % 100),
                "description": name(index),
                "nodes": [{"name": name(index), "operator": "Gemm" if index % 5 == 0 else "Conv"}],
                "macs": macs,
                "weights_bytes": traffic // 2,
                "traffic_bytes": traffic,
                "predicted": predicted | {"dma_bytes": traffic, "bottleneck": "compute" if compute > copy else name(0)},
                "measured": {"packets": compute + 100, "dma_bytes": traffic} if index % 7 else None,
            }
        )
        place = {"offset": index % 2 << 16, "bytes": chance.randint(1, 1 << 16)}
        buffers.append(
            {"name": name(index), "memory": name(0), "first": index, "last": min(index + 1, layers - 1)} | place
        )
    report = {
        "name": name(0),
        "target": name(0),
        "macs": sum(row["macs"] for row in rows),
        "weights_bytes": 3 << 20,
        "ram_bytes": 128 << 10,
        "ram_lower_bound_bytes": 120 << 10,
        "inputs": [{"name": name(0), "dtype": "f32", "shape": [1, 3, 8, 8]}],
        "predicted": {"cycles": 2_500_000, "seconds": 0.0025, "dma_bytes": 4096, "bottleneck": name(0)},
        "measured": {"packets": 2_600_000, "dma_bytes": 4096},
        "memories": [{"name": name(0), "used_bytes": 128 << 10, "size": 256 << 10}],
        "roofline": {"macs_per_cycle": 64, "bytes_per_cycle": 8},
        "layers": rows,
        "buffers": buffers,
        "quantization": {
            "layers": [
                {"name": row["name"], "format": "int8", "snr_db": chance.uniform(15, 45), "saturated": 0.002}
                for row in rows
            ]
        },
    }
    functions = {row["function"] for row in rows}
    sources = {
        f: f"// {f}\nvoid run(In<float, 4> x) {{\n  for (int i = 0; i < 4 && x(i); ++i) {{}}\n}}"
        for f in sorted(functions)
    }
    return report, sources, {f: f"function {f}:\n  tile i in 0..4:" for f in sorted(functions)}


def sections(page):
    return re.findall(r'<section id="([^"]*)"', page)


def test_a_section_appears_only_with_its_data():
    full = ["summary", "layers", "memory-map", "roofline", "timeline", "quantization", "code"]
    assert sections(render_page(*made_up(3))) == full
    assert sections(render_page({})) == ["summary"]
    report, sources, _ = made_up(3)
    for key, section in [("buffers", "memory-map"), ("roofline", "roofline"), ("quantization", "quantization")]:
        assert sections(render_page(report | {key: None}, sources)) == [name for name in full if name != section]


def test_any_field_of_the_report_or_of_its_layers_may_be_missing():
    report, sources, trees = made_up(3)
    variants = [report | {key: None} for key in report]
    variants += [
        report | {"layers": [layer | {key: None} for layer in report["layers"]]}
        for key in report["layers"][0].keys() - {"name"}
    ]
    for variant in variants:
        assert "None" not in render_page(variant, sources, trees)


def test_zero_and_infinite_figures_are_drawn_as_nothing():
    layer = {"name": "empty", "macs": 0, "traffic_bytes": 0, "predicted": {"cycles": 0}}
    report = {
        "layers": [layer],
        "buffers": [{"name": "empty", "offset": 0, "bytes": 0, "first": 0, "last": 0}],
        "roofline": {"macs_per_cycle": 8, "bytes_per_cycle": None},
        "quantization": {"layers": [{"name": "exact", "snr_db": math.inf}]},
    }
    assert sections(render_page(report)) == ["summary", "layers", "quantization", "mapping"]


def test_measured_times_stand_beside_predicted_ones():
    layers = [{"name": "a", "predicted": {"cycles": 1000}}, {"name": "b", "predicted": {"cycles": 3000}}]
    report = {"predicted": {"cycles": 4000, "seconds": 0.004}, "layers": layers}
    page = render_page(report, measured={"seconds": 0.007, "layers": [{"seconds": 0.005}, {"seconds": 0.002}]})
    assert re.findall(r">(\d+) ms<", page) == ["4", "7", "1", "5", "3", "2"]
    assert "71% of the measured time" in page


def test_code_that_was_not_costed_shows_no_predicted_time():
    assert "Predicted" not in render_page({"predicted": {"cycles": 0, "seconds": 0.0}})


def test_the_figures_of_simulate_are_shown():
    counts = {"reads": 1_234_567, "fills": 48, "updates": 0, "utilized_capacity": 3}
    report = {"cycles": 4800, "computes": 96_000, "energy_pj": 2.5e6, "levels": {"Buffer": {"tensors": {"W": counts}}}}
    page = render_page(report, trees={"product": "tile i in 0..4:"})
    assert sections(page) == ["summary", "levels", "accesses", "mapping"]
    assert all(text in page for text in ("4.8 k cycles", "96 k", "2.5 µJ", "1,234,567", " i in 0..4:"))


def test_the_page_of_a_mapping_shows_its_levels_and_its_roofline(cli, tmp_path):
    status, printed, _ = cli("simulate", ROOT / "examples/mappings/fused.yaml", "--json", "--html", tmp_path / "page")
    page, report = (tmp_path / "page").read_text(encoding="utf-8"), json.loads(printed)
    assert status == 0
    assert sections(page) == ["summary", "levels", "layers", "accesses", "roofline", "timeline", "mapping"]
    assert numbers.energy(report["levels"]["DRAM"]["energy_pj"]) in page and "peak: 168 a cycle" in page
    assert set(re.findall(r'href="#([^"]*)"', page)) <= set(re.findall(r' id="([^"]*)"', page))


def test_an_integer_model_is_held_against_the_integer_peak_and_shows_its_errors():
    report = made_up(3)[0] | {"float_ops": 0, "roofline": {"macs_per_cycle": 2, "integer_macs_per_cycle": 256}}
    report["quantization"]["outputs"] = [{"name": "y", "snr_db": 31.25}, {"name": "z", "snr_db": 50}]
    page = render_page(report)
    assert "8-bit peak: 256" in page and "float peak" not in page and "<dd>31.2 dB</dd>" in page
    report["quantization"] |= {"precision": "int8", "left_in_float": [{"name": "warp", "reason": "no integer form"}]}
    assert all(
        text in render_page(report | {"float_ops": 1}) for text in ("8-bit peak", "float peak", "no integer form")
    )


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (numbers.count, 0, "0"),
        (numbers.count, 999_600, "1 M"),
        (numbers.count, 1_814_073_344, "1.81 G"),
        (numbers.size, 1000, "1,000 B"),
        (numbers.size, 262_144, "256 KiB"),
        (numbers.duration, 0.0123, "12.3 ms"),
        (numbers.duration, 4000, "4,000 s"),
        (numbers.percent, 0.0001, "<0.1%"),
    ],
)
def test_figures_have_three_digits_and_a_unit(write, value, text):
    assert write(value) == text


def test_names_stay_text_and_nothing_is_loaded(tmp_path):
    name = """{} <u a="1" b='2'>é & </u></title></pre><!--""".format
    script = """return [
        $$("u, [a], [b], [src], link").length,
        $$("[href]").filter((link) => !document.getElementById(link.getAttribute("href").slice(1))).length,
        performance.getEntriesByType("resource").length,
        document.title,
        $$("#layers tbody a").map((link) => link.textContent),
        $("pre").textContent,
    ];"""
    report, sources, trees = made_up(2, name)
    seen = evaluate(render_page(report, sources, trees), script, tmp_path)
    assert seen == [0, 0, 0, f"{name(0)} - Tilewright", [name(0), name(1)], sources[name(0)]]


def test_500_layers_sort_filter_and_lead_to_their_code(tmp_path):
    script = """
        const order = () => $$("#layers tbody tr:not([hidden])").map((row) => Number(row.cells[0].textContent));
        const sort = (title) => {
            $$("#layers th button").find((button) => button.textContent === title).click();
            return order();
        };
        const seen = {
            largest: sort("Multiply-adds"), smallest: sort("Multiply-adds"), measured: sort("Measured packets"),
            named: sort("Layer"),
        };
        $("#layers input").value = "GEMM";
        $("#layers input").dispatchEvent(new Event("input", {bubbles: true}));
        seen.filtered = order();
        $('#layers a[href="#layer-345"]').click();
        seen.opened = $$("details[open] summary code").map((code) => code.textContent);
        seen.strays = $$("svg rect, svg circle, svg text").filter((mark) => {
            const inner = mark.getBoundingClientRect(), outer = mark.closest("svg").getBoundingClientRect();
            return inner.left < outer.left || inner.right > outer.right
                || inner.top < outer.top || inner.bottom > outer.bottom;
        }).length;
        seen.marks = ["#memory-map rect", "#roofline circle", "#timeline rect"].map((marks) => $$(marks).length);
        seen.fits = document.documentElement.scrollWidth <= innerWidth;
        return seen;
    """
    report, sources, trees = made_up(500)
    seen = evaluate(render_page(report, sources, trees), script, tmp_path)
    macs = [layer["macs"] for layer in report["layers"]]
    assert [macs[index] for index in seen["largest"]] == sorted(macs, reverse=True)
    assert [macs[index] for index in seen["smallest"]] == sorted(macs)
    assert set(seen["measured"][-72:]) == set(range(0, 500, 7))
    assert seen["named"] == list(range(500))
    assert seen["filtered"] == list(range(0, 500, 5))
    assert seen["opened"] == ["layer45"]
    assert (seen["marks"], seen["strays"], seen["fits"]) == ([500, 500, 1500], 0, True)
