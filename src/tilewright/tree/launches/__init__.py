"""Turns a tree whose loops are bound to a GPU into launches, which both the cost model and the printer read."""
