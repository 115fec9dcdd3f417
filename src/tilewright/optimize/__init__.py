"""Graph rewrites that pay on every target."""
