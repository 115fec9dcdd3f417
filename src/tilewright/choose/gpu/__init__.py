"""The chooser for GPUs."""
