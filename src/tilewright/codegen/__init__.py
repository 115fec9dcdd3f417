"""The C++ printer. `include/` is the compute library."""
