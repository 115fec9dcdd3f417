"""Choices for the whole model that depend on the target: layouts, fusion and algorithms."""
