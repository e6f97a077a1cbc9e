"""Reference implementations for the averaging tests: explicit objectives, minimized by a generic optimizer."""

import numpy as np
from scipy.optimize import minimize


def find_minimizer(objective, *shape):
    """Return the array of `shape` that minimizes `objective`, by BFGS with complex-step gradients."""
    result = minimize(lambda flat: objective(flat.reshape(shape)), np.zeros(np.prod(shape)), jac="cs", tol=1e-10)
    return result.x.reshape(shape)


def compute_pairwise_penalty(similarity, values):
    """Return sum_rs similarity_rs |values_r - values_s|^2."""
    values = values.reshape(len(values), -1)
    return (similarity[..., None] * (values[:, None] - values) ** 2).sum()


def sample_similarity(rng, size):
    """Return a `size` by `size` matrix drawn from `rng`: asymmetric, non-negative, with zeros, and connected."""
    return rng.exponential(size=(size, size)) * (rng.random((size, size)) < 0.6) + 0.1 * np.eye(size, k=1)
