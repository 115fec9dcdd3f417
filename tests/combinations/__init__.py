"""Draws a source and the options of a build together. Each draw works, or is refused by name with nothing written."""
