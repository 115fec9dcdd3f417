"""Sweeps of a target's parameters: their points, how they are run, and the folder that keeps the results."""
