"""Element types, scalar and affine expressions, source locations and diagnostics."""
