"""The choosers, which find a schedule for a kernel. They produce steps, and construct no node of the tree."""
