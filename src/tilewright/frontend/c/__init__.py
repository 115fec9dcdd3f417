"""Reads loop nests from C files, through Clang's preprocessor and parser, with C's own types and arithmetic."""
