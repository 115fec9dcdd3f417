"""Reads a Python function that holds a loop nest, and gives a tree function that computes the same bits."""

from tilewright.frontend.nest.arguments import example_inputs, scalar_types
from tilewright.frontend.nest.importer import import_nest, import_with_ports
from tilewright.frontend.nest.source import NestSource, load_nest

__all__ = ["NestSource", "example_inputs", "import_nest", "import_with_ports", "load_nest", "scalar_types"]
