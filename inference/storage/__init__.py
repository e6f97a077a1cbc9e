"""The saved file format."""
