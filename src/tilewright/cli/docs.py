"""`tilewright docs`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

from typer import Argument

from tilewright.core.choices import choice

_PACKAGE = Path(__file__).parents[1]
_FOLDERS = (_PACKAGE / "docs", _PACKAGE.parents[1] / "docs")
"""An installed package has the manual inside it, and a checkout has it beside `src`."""
_HEADING_OR_CODE = re.compile(r"^```.*?^```|^(#+) ([^\n]*)", re.MULTILINE | re.DOTALL)


def command(
    page: Annotated[str | None, Argument(metavar="[PAGE[#SECTION]]", help="Such as models#pinning-shapes.")] = None,
) -> None:
    """List the pages of the manual, or print one."""
    pages = {path.stem: path for path in sorted(next(filter(Path.is_dir, _FOLDERS)).glob("*.md"))}
    if page is None:
        width = max(map(len, pages))
        for name, path in pages.items():
            print(f"{name:<{width}}  {path.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}")
        return
    name, _, anchor = page.removeprefix("docs/").partition("#")
    text = pages[choice("the page", name.removesuffix(".md"), pages)].read_text(encoding="utf-8")
    print((_section(text, anchor) if anchor else text).rstrip())


def _section(text: str, anchor: str) -> str:
    headings = [match for match in _HEADING_OR_CODE.finditer(text) if match[1]]
    anchors = {re.sub(r"[^\w\- ]", "", x[2].lower()).replace(" ", "-"): x for x in reversed(headings)}
    first = anchors[choice("the section", anchor, reversed(anchors))]
    ends = (x.start() for x in headings if x.start() > first.start() and len(x[1]) <= len(first[1]))
    return text[first.start() : next(ends, len(text))]
