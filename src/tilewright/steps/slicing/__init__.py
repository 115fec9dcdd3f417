"""What the steps in `slices.py` do: cut a kernel into slices, and put copies around the tree of one slice."""
