"""Compilation, threads, progress bars and random variates."""
