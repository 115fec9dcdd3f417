"""A hunt for slow layers among seeded cases of every operator family."""
