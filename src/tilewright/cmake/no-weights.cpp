// The model has no weights.
