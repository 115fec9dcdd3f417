"""The chooser for processors: a recipe for each kind of stage, which ranks its candidates by a quick estimate."""
