"""Passes that take a scheduled tree to one that can be printed."""
