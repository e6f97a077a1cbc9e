"""Integrals over each task's coefficients, cluster and latents, or over a field, given the population."""
