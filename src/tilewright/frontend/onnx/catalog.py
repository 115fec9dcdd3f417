"""Writes docs/operators.md: `python -m tilewright.frontend.onnx.catalog > docs/operators.md`."""

from __future__ import annotations

import textwrap

import onnx

from tilewright.frontend.onnx.registry import built_in_operators
from tilewright.frontend.onnx.runtime_schemas import DOMAIN, ENTRIES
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

## ONNX Runtime's operators

ONNX Runtime writes these when it saves a model at its basic or extended level, and so do its transformers optimizer
and its quantizers. Each is taken apart into the operations of the plain model. An attribute or an input that is not
modelled is refused by name. In the domain `com.microsoft`:

{runtime}

In the default domain, in every opset:

{early}

The domain `com.microsoft.nchwc` is not supported. ONNX Runtime writes it at the level `ORT_ENABLE_ALL` for the
processor that it runs on: save the model at `ORT_ENABLE_EXTENDED` instead.

The attention operators give a cache as the past one with the new entries at its end, so that as state it is appended to
in place. GroupQueryAttention does that for a batch of one, where `seqlens_k` must count the whole cache. With a larger
batch, each sequence has its own length and the cache is copied. So is a cache that is a buffer of one size, which the
model shows by a smaller `total_sequence_length` or by declaring `present_key` with the shape of `past_key`.
{foreign}
## Not supported

Each is refused by name, and can be supplied as a [custom operator](custom-operators.md).

{missing}

## Adding an operator

Write a function in the family's file under `src/tilewright/frontend/onnx/operators/`. The node's operands, types and
attributes have been checked against ONNX's schema before it is called, and the attributes have their defaults.

```python
@operator("Softsign")
def softsign(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.map(lambda x: x / (1 + apply("abs", x)), x)
```

Then generate this page again, and take the operator's cases out of `tests/frontend/onnx/node_exceptions.toml`. One of
ONNX Runtime's operators also needs its schema in `runtime_schemas.py`.
"""


def _paragraph(names: list[str]) -> str:
    return textwrap.fill(", ".join(sorted(names, key=str.lower)), 120)


def _in_domain(domain: str) -> list[str]:
    return [name.removeprefix(f"{domain}::") for name in built_in_operators() if name.startswith(f"{domain}::")]


def _expands(name: str) -> bool:
    signature = signature_of("", name, NEWEST_OPSET)
    return signature is not None and signature.has_body


def operators_page() -> str:
    table = built_in_operators()
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {schema.name for schema in schemas if not schema.domain and schema.since_version <= NEWEST_OPSET}
    rest = standard - table.keys()
    domains = sorted({name.partition("::")[0] for name in table if "::" in name} - {DOMAIN})
    return _PAGE.format(
        oldest=OLDEST_OPSET,
        newest=NEWEST_OPSET,
        supported=_paragraph([name for name in standard & table.keys() if not table[name].note]),
        expanded=_paragraph([name for name in rest if _expands(name)]),
        restricted="\n".join(f"| {name} | {table[name].note} |" for name in sorted(table) if table[name].note),
        runtime=_paragraph(_in_domain(DOMAIN)),
        early=_paragraph(list(ENTRIES[""])),
        foreign="".join(f"\n## The domain `{domain}`\n\n{_paragraph(_in_domain(domain))}\n" for domain in domains),
        missing=_paragraph([name for name in rest if not _expands(name)]),
    )


if __name__ == "__main__":
    print(operators_page(), end="")
