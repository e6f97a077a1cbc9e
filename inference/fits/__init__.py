"""The `Fit` classes, and comparisons of fits."""
