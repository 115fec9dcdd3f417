"""The importers of the built-in operators, by family. `registry` says how to write one."""
