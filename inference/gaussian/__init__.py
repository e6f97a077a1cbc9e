"""Gaussian potentials and batched linear algebra."""
