"""Summaries and predictions computed from posterior draws."""
