"""Compiling, caching, loading and running generated code."""
