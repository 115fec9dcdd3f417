"""Writes docs/operators.md: `python -m tilewright.frontend.onnx.catalog > docs/operators.md`."""

from __future__ import annotations

import textwrap

import onnx

from tilewright.frontend.onnx.counted import counted_operators
from tilewright.frontend.onnx.open_extents import RULES
from tilewright.frontend.onnx.registry import built_in_operators
from tilewright.frontend.onnx.schemas import NEWEST_OPSET, OLDEST_OPSET, signature_of

_PAGE = """\
# ONNX operators

This page is generated from the importer's table, by `python -m tilewright.frontend.onnx.catalog > docs/operators.md`.
It covers opsets {oldest} to {newest}. `tilewright check` tells whether one model compiles, and [models.md](models.md)
has the element types, the limits and the rules for shapes.

## Supported

{supported}

## Supported through their definition

ONNX defines these in terms of other operators, and they are imported from that definition.

{expanded}

## Supported with a restriction

| Operator | Restriction |
|---|---|
{restricted}

## Operators of other domains

{foreign}

## Not supported

Each is refused by name, and can be supplied as a [custom operator](custom-operators.md).

{missing}

## Operators that take a result whose size depends on data

{counted}

## Adding an operator

Write a function in the family's file under `src/tilewright/frontend/onnx/operators/`. The node's operands, types and
attributes have been checked against ONNX's schema before it is called, and the attributes have their defaults.

```python
@operator("Softsign")
def softsign(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.map(lambda x: x / (1 + apply("abs", x)), x)
```

Then generate this page again, and take the operator's cases out of `tests/frontend/onnx/node_exceptions.toml`.
"""


def _paragraph(names: list[str]) -> str:
    return textwrap.fill(", ".join(sorted(names, key=str.lower)), 120)


def _expands(name: str) -> bool:
    signature = signature_of("", name, NEWEST_OPSET)
    return signature is not None and signature.has_body and name != "Bernoulli"  # whose body draws random numbers


def operators_page() -> str:
    table = built_in_operators()
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {schema.name for schema in schemas if not schema.domain and schema.since_version <= NEWEST_OPSET}
    rest = standard - table.keys()
    return _PAGE.format(
        oldest=OLDEST_OPSET,
        newest=NEWEST_OPSET,
        supported=_paragraph([name for name in standard & table.keys() if not table[name].note]),
        expanded=_paragraph([name for name in rest if _expands(name)]),
        restricted="\n".join(f"| {name} | {table[name].note} |" for name in sorted(table) if table[name].note),
        foreign=_paragraph([name for name in table if "::" in name]),
        missing=_paragraph([name for name in rest if not _expands(name)]),
        counted=_paragraph(list({*counted_operators(), *RULES})),
    )


if __name__ == "__main__":
    print(operators_page(), end="")
