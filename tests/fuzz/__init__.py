"""Feeds damaged files to every reader. Each must give a result or a `TilewrightError`, soon and in little memory.

`python -m tests.fuzz --seconds 600` runs for as long as you like, and `test_fuzz.py` runs a fixed number of cases.
"""
