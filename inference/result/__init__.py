"""What an inference method is, and what it returns."""
