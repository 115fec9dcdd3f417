"""Checked loop transformations, and the recipes and searches that choose them."""
