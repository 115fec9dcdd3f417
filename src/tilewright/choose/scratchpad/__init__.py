"""Operator slicing: runs a layer one slice at a time, with the slice's operands in a scratchpad."""
