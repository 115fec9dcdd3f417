"""Readers that turn users' files and functions into a graph or a tree."""
