"""The graph: whole-tensor operations in SSA form, with static shapes."""
