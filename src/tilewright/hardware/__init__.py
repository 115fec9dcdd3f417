"""The target description, host detection and the built-in targets."""
