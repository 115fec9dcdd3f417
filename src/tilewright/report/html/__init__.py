"""`report.html`: the contents of `report.json` as one page that needs no other file and no network."""

from tilewright.report.html.page import render_page

__all__ = ["render_page"]
