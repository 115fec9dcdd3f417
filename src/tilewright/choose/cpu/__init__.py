"""Recipes: they choose, with the cost model, the steps that make a group of layers fast on a target."""
