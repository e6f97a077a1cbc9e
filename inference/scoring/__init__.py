"""Predictive scores: pointwise log likelihood, PSIS-LOO and K-fold cross-validation."""
