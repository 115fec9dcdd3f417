"""Prints a program for a GPU as a CUDA project. Expressions and statements come from the printer of C++."""
