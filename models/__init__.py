"""Model specifications: a prior over the task coefficients, a likelihood, and an optional hidden layer."""
