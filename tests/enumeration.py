"""Exact posteriors over partitions for tasks with only an intercept, by enumeration and quadrature.

Nothing here uses taskzoo. A task is represented by its likelihood on `GRID`.
"""

import itertools
from functools import cache

import numpy as np
from scipy import integrate, stats
from scipy.special import expit, gammaln, softmax

GRID = np.linspace(-14, 14, 701)
GRID_SPACING = GRID[1] - GRID[0]
#: Gauss-Legendre nodes and weights for a HalfNormal(1) standard deviation.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(40)
SD_NODES = 5 * ((_NODES + 1) / 2) ** 2
SD_WEIGHTS = _WEIGHTS * 2.5 * (_NODES + 1) * stats.halfnorm.pdf(SD_NODES)


@cache
def build_gaussian_kernel(sd):
    """Return the matrix whose row i holds the weights of N(GRID[i], `sd`^2) on the grid."""
    weights = softmax(-0.5 * ((GRID[:, None] - GRID) / sd) ** 2, axis=1)
    # Subnormal numbers make matrix products many times slower.
    return np.where(weights > 1e-100, weights, 0.0)


def compute_grid_likelihoods(data, likelihood):
    """Return each task's likelihood on `GRID`. `likelihood` is "bernoulli", or "gaussian" with unit noise."""
    if likelihood == "gaussian":
        by_row = stats.norm.logpdf(data.y[:, None], GRID)
    else:
        by_row = stats.bernoulli.logpmf(data.y[:, None], expit(GRID))
    return np.exp([by_row[data.task_index == task].sum(0) for task in range(data.n_tasks)])


def enumerate_partitions(task_count):
    """Return every partition of `task_count` tasks once, as labels in order of first appearance."""
    prefixes = [()]
    for _ in range(task_count):
        prefixes = [(*labels, label) for labels in prefixes for label in range(max(labels, default=-1) + 2)]
    return np.array(prefixes)


def multiply_subsets(likelihoods):
    """Return the product over each subset of the tasks on axis 0 of `likelihoods`, indexed by its bit mask."""
    products = np.ones((1, *likelihoods.shape[1:]))
    for likelihood in likelihoods:
        products = np.concatenate([products, products * likelihood])
    return np.where(products > 1e-150, products, 0.0)


def get_cluster_masks(labels):
    """Return the bit mask of each cluster of `labels`."""
    return np.bincount(labels, 2 ** np.arange(len(labels))).astype(int)


def build_finite_evidence(likelihoods, tied):
    """Return p(y | partition) for `likelihoods`, under the default hyperpriors of `Clusters(tied=tied)` and `Gated`."""
    convolved = np.stack([likelihoods @ build_gaussian_kernel(sd).T for sd in SD_NODES], axis=1)
    # The axes are the subset, the standard deviation and the base mean.
    by_subset = np.tensordot(multiply_subsets(convolved), build_gaussian_kernel(1.0).T, 1)
    base_mean_weights = stats.norm.pdf(GRID, 0, 2.5) * GRID_SPACING

    def compute_evidence(labels):
        by_cluster = by_subset[get_cluster_masks(labels)]
        return (SD_WEIGHTS @ by_cluster.prod(0) if tied else (SD_WEIGHTS @ by_cluster).prod(0)) @ base_mean_weights

    return compute_evidence


def build_fixed_base_evidence(likelihoods, scale):
    """Return p(y | partition) for `likelihoods`, where each cluster's intercept is N(0, `scale`^2)."""
    by_subset = multiply_subsets(likelihoods) @ stats.norm.pdf(GRID, 0, scale) * GRID_SPACING
    return lambda labels: by_subset[get_cluster_masks(labels)].prod()


def build_learned_base_evidence(likelihoods, shape, rate):
    """Return p(y | partition) for `likelihoods`, under a base measure of precision Gamma(`shape`, `rate`).

    Both the base mean and the clusters' intercepts around it have that precision.
    """
    sds = stats.gamma.ppf((np.arange(60) + 0.5) / 60, shape, scale=1 / rate) ** -0.5
    base_mean_weights = np.array([build_gaussian_kernel(sd)[len(GRID) // 2] for sd in sds])
    products = multiply_subsets(likelihoods)
    by_subset = np.stack([products @ build_gaussian_kernel(sd).T for sd in sds], axis=1)
    return lambda labels: (by_subset[get_cluster_masks(labels)].prod(0) * base_mean_weights).sum(1).mean()


def build_dirichlet_prior(k, a=1.0):
    """Return the probability of a partition into at most `k` clusters with Dirichlet(`a`, ..., `a`) weights."""

    def compute_probability(labels):
        sizes = np.bincount(labels)
        labeling_count = np.prod(k - np.arange(len(sizes)))
        log_probability = gammaln(k * a) - gammaln(k * a + len(labels)) + (gammaln(a + sizes) - gammaln(a)).sum()
        return max(labeling_count, 0) * np.exp(log_probability)

    return compute_probability


def build_gate_prior(feature):
    """Return the probability of a partition under a gate on `feature`, with two clusters.

    The differences between the clusters' gate coefficients are N(0, 2 x 1.5^2).
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    coefficients = np.array(list(itertools.product(nodes * 1.5 * np.sqrt(2), repeat=2)))
    node_weights = np.outer(weights, weights).ravel() / weights.sum() ** 2
    probabilities = expit(coefficients[:, :1] + coefficients[:, 1:] * feature)

    def compute_probability(labels):
        if labels.max() > 1:
            return 0
        return 2 * node_weights @ np.where(labels == 1, probabilities, 1 - probabilities).prod(1)

    return compute_probability


def build_restaurant_prior(alpha=None, gamma=None):
    """Return the Chinese-restaurant probability of a partition, at `alpha` or under a (shape, rate) prior `gamma`."""

    @cache
    def compute_count_term(cluster_count, task_count):
        def compute_at(alpha):
            return alpha ** (cluster_count - 1) * np.exp(gammaln(alpha + 1) - gammaln(alpha + task_count))

        if gamma is None:
            return compute_at(alpha)
        shape, rate = gamma
        quantile = stats.gamma(shape, scale=1 / rate).ppf
        return integrate.quad(lambda u: compute_at(quantile(u)), 0, 1, points=[0.5, 0.9, 0.99], limit=200, epsabs=0)[0]

    return lambda labels: compute_count_term(labels.max() + 1, len(labels)) * np.exp(gammaln(np.bincount(labels)).sum())


class ExactPosterior:
    """The posterior over all partitions of `task_count` tasks, given functions `prior` and `evidence` of the labels."""

    def __init__(self, task_count, prior, evidence):
        self.labels = enumerate_partitions(task_count)
        joint = np.array([mass * evidence(labels) if (mass := prior(labels)) else 0.0 for labels in self.labels])
        self.log_evidence = np.log(joint.sum())
        self.probabilities = joint / joint.sum()
        self.coclustering = np.einsum("p,pij->ij", self.probabilities, self.labels[:, None] == self.labels[..., None])
        #: Entry k is the probability of k + 1 clusters.
        self.count_probabilities = np.bincount(self.labels.max(1), self.probabilities, task_count)
