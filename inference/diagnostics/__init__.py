"""Convergence and importance sampling diagnostics."""
