"""What a compilation tells its user, as JSON and for the terminal."""
