"""The Scope/Tile/Op tree: explicit loops over buffers, which are costed and printed as C++."""
