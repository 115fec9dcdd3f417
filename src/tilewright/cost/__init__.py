"""Predicted traffic, capacity, cycles and energy."""
