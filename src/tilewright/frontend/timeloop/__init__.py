"""Readers for the files of Timeloop (v3 and v4) and of TileFlow."""
