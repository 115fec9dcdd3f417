"""What the pictures that are files of their own share: the document around them, and their text."""

from __future__ import annotations

from tilewright.report.html.markup import Content, Markup, element

INK = "#1f2933"
_NAMESPACE = "http://www.w3.org/2000/svg"


def document(width: float, height: float, font_size: int, *content: Content) -> str:
    paper, box = element("rect", width=width, height=height, fill="white"), f"0 0 {width:g} {height:g}"
    style: dict[str, str | float] = {"font_family": "sans-serif", "font_size": font_size, "fill": INK}
    picture = element("svg", paper, content, xmlns=_NAMESPACE, width=width, height=height, viewBox=box, **style)
    return f"{picture}\n"


def clean(words: str) -> str:
    """XML cannot hold most control characters, even escaped."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in words)


def text(x: float, y: float, words: str, **style: str | float) -> Markup:
    return element("text", clean(words), x=x, y=y, **style)
