"""Log densities of a model on its data."""
