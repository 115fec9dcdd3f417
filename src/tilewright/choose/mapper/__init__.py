"""The search for the best mapping of one group of statements."""
