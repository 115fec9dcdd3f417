"""The page as a whole: the list of its sections, with the style sheet and the script written into it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import resources

from tilewright.report.html import charts, listings, tables
from tilewright.report.html.figures import Record
from tilewright.report.html.markup import Markup, Section, element
from tilewright.report.html.summary import summary

# The policy has the browser refuse every request, so the page behaves the same offline.
_SETTINGS = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">"
)


def render_page(
    report: Record,
    sources: Mapping[str, str] | None = None,
    trees: Mapping[str, str] | None = None,
    measured: Record | None = None,
) -> str:
    """The HTML for a report of `compile`, `simulate` or `map`. A section appears only if its data is there.

    `sources` and `trees` hold each function's C++ and its printed tree, by the function's name. `measured` is what
    `profile` returned, and is shown beside the predictions.
    """
    if measured:
        report = _with_measurements(report, measured)
    if report.get("groups"):
        report = _with_groups_as_layers(report, next(iter(trees or {}), None))
    candidates = [
        summary(report),
        tables.size_table(report),
        tables.level_table(report),
        tables.layer_table(report),
        tables.access_table(report),
        charts.memory_map(report),
        charts.roofline(report),
        charts.timeline(report),
        tables.quantization_table(report),
        listings.code(report, sources or {}, trees or {}),
    ]
    return render_sections(report.get("name") or "Report", _setting(report), [x for x in candidates if x])


def render_sections(name: str, setting: str, sections: Sequence[Section]) -> str:
    links = element("nav", (element("a", section.title, href=f"#{_anchor(section)}") for section in sections))
    head = element("head", _SETTINGS, element("title", f"{name} - Tilewright"), element("style", _asset("style.css")))
    body = element(
        "body",
        element("header", element("h1", name, " ", element("small", setting)), links),
        element("main", map(_render_section, sections)),
        element("script", _asset("script.js")),
    )
    return f"<!DOCTYPE html>\n{element('html', head, body, lang='en')}\n"


def _with_measurements(report: Record, measured: Record) -> Record:
    layers = report.get("layers") or []
    if measured.get("layers"):
        layers = [{**layer, "measured": own} for layer, own in zip(layers, measured["layers"], strict=True)]
    return {**report, "measured": measured, "layers": layers}


def _with_groups_as_layers(report: Record, function: str | None) -> Record:
    """A simulated mapping runs its groups of fused statements in turn, as a compiled model does its layers."""
    groups, main = report["groups"], next(iter(report["levels"].values()))
    layers = [
        {
            "name": " + ".join(group["statements"]),
            "function": function,
            "macs": group["computes"],
            "nodes": [{"operator": operator} for operator in group["operators"]],
            "traffic_bytes": group["main_memory_bytes"],
            "predicted": {key: group.get(key) for key in ("cycles", "bottleneck", "energy_pj", "power_w")},
        }
        for group in groups
    ]
    busy = report["utilization"] * report["cycles"]
    roofline = {
        "macs_per_cycle": report["computes"] / busy if busy else None,
        "bytes_per_cycle": main["moved_bytes"] / main["cycles"] if main["cycles"] else None,
    }
    return {**report, "layers": layers, "roofline": roofline}


def _setting(report: Record) -> str:
    threads = report.get("threads") or 1
    parts = [f"on {report['target']}" if report.get("target") else "", f"{threads} threads" if threads > 1 else ""]
    return ", ".join(filter(None, parts))


def _anchor(section: Section) -> str:
    return section.title.lower().replace(" ", "-")


def _render_section(section: Section) -> Markup:
    explanation = element("p", section.explanation) if section.explanation else None
    return element("section", element("h2", section.title), explanation, section.body, id=_anchor(section))


def _asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))
