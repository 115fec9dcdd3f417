"""Workloads, their mappings onto a machine, and the files that hold them."""
