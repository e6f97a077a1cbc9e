"""Tables of clusters and gates, and the strength of the evidence for clusters."""

import itertools

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int

from taskzoo.datasets.messages import mention_parameter
from taskzoo.inference.draws import get_thinning_indices
from taskzoo.inference.findings import Finding
from taskzoo.inference.posterior.partition import AlignedLabels
from taskzoo.inference.posterior.summaries import summarize_columns
from taskzoo.inference.result.method import Result
from taskzoo.inference.result.population import LowRankCovariance, PopulationParameters, transform_vectors

#: An equal mixture of two Gaussians with one covariance is bimodal beyond this Mahalanobis distance between the means.
_MIN_MAHALANOBIS_DISTANCE = 2.0
#: Smaller clusters do not count as evidence.
_MIN_CLUSTER_SIZE = 2
#: The evidence is "weak" if two clusters are separated with a lower posterior probability.
_MIN_SEPARATION_PROBABILITY = 0.95
#: The number of standard deviations by which the log likelihood ratio must exceed its value under overfitting.
_LIKELIHOOD_RATIO_Z_SCORE = 2
_MAX_ASSESSED_DRAWS = 1000
#: A cluster outside the point estimate of the partition is listed if it is occupied with a higher probability.
_MIN_OCCUPANCY_PROBABILITY = 0.5
#: An input "separates" a cluster from the rest if the standardized difference and its z-score both exceed these.
_MIN_INPUT_SEPARATION = 1.0
_MIN_INPUT_Z_SCORE = 2.5
#: The effect of a task feature on a gate is "clear" if its central interval of this probability excludes zero.
_GATE_INTERVAL_PROBABILITY = 0.95

WEAK_CLUSTERS = Finding(
    "note",
    "weak clusters",
    "The evidence for clusters is weak: the data do not show two groups of tasks that are well separated and whose "
    "members are known.",
    "Do not interpret the partition. Compare with "
    + mention_parameter("prior=SharedMean", "tz.priors.SharedMean() in tz.compare")
    + ".",
)

IDENTICAL_CLUSTERS = Finding(
    "note",
    "identical within clusters",
    "This prior makes a cluster's tasks identical, so it also splits a unimodal distribution of tasks into clusters.",
    "To test whether the clusters are separated, fit it with scatter=True.",
)


def assess_cluster_evidence(aligned: AlignedLabels, result: Result) -> str:
    """Return "weak", "clear" or "untested" for the clusters of `result`, whose labels are `aligned`.

    Without a full-rank within-cluster covariance any two different means count as separated, hence "untested".
    """
    large_clusters = np.flatnonzero(np.bincount(aligned.partition) >= _MIN_CLUSTER_SIZE)
    if _is_gain_within_overfitting(result, len(large_clusters)):
        return "weak"
    if _estimate_separation_probability(aligned, result.population, large_clusters) < _MIN_SEPARATION_PROBABILITY:
        return "weak"
    return "clear" if result.problem.structure.effect_rank >= result.draws.coef.shape[-1] else "untested"


def _is_gain_within_overfitting(result: Result, cluster_count: int) -> bool:
    """Return whether overfitting explains the log likelihood ratio of the mixture against one Gaussian.

    A method that approximates a single mode is also certain of clusters that it fitted to noise. With p extra
    parameters, the ratio must reach p + 2 sqrt(p).
    """
    if result.log_likelihood_ratio is None:
        return False
    structure = result.problem.structure
    latents_per_cluster = structure.layout.get_cluster_indices(structure.max_clusters).shape[1]
    extra_count = max(cluster_count - 1, 0) * (1 + structure.base_rank + latents_per_cluster)
    return bool(result.log_likelihood_ratio < extra_count + _LIKELIHOOD_RATIO_Z_SCORE * np.sqrt(extra_count))


def _estimate_separation_probability(
    aligned: AlignedLabels, population: PopulationParameters, clusters: np.ndarray
) -> float:
    """Return the posterior probability that two of `clusters` are separated, under their pooled covariance."""
    draw_indices = get_thinning_indices(len(aligned.sizes), _MAX_ASSESSED_DRAWS)
    means = aligned.relabel_clusters(population.cluster_means)[draw_indices]
    factor = aligned.relabel_clusters(population.within_covariance.factor)[draw_indices]
    scale = aligned.relabel_clusters(population.within_covariance.scale)[draw_indices]
    sizes = aligned.sizes[draw_indices]
    jitter = 1e-12 * np.eye(means.shape[-1])
    is_separated = np.zeros(len(draw_indices), bool)
    for first, second in itertools.combinations(clusters, 2):
        pair = [first, second]
        pair_sizes = sizes[:, pair]
        weights = pair_sizes / np.maximum(pair_sizes.sum(1, keepdims=True), 1)
        covariances = LowRankCovariance(factor[:, pair], scale[:, pair]).to_dense()
        pooled_covariance = (weights[..., None, None] * covariances).sum(1) + jitter
        difference = (means[:, first] - means[:, second])[..., None]
        squared_distance = (difference.mT @ np.linalg.solve(pooled_covariance, difference))[:, 0, 0]
        is_separated |= (squared_distance > _MIN_MAHALANOBIS_DISTANCE**2) & (pair_sizes >= _MIN_CLUSTER_SIZE).all(1)
    return float(is_separated.mean())


def _compare_with_other_clusters(
    cluster: int,
    sizes: Int[np.ndarray, "draw cluster"],
    means: Float[np.ndarray, "draw cluster input"],
    within_sd: Float[np.ndarray, "draw cluster input"],
) -> tuple[np.ndarray, np.ndarray]:
    """Return, by input, the standardized difference of `cluster` from the others' weighted mean, and its z-score."""
    other_sizes = np.where(np.arange(sizes.shape[1]) == cluster, 0, sizes)
    is_comparable = (sizes[:, cluster] > 0) & other_sizes.any(1)
    if is_comparable.sum() < 2:
        return np.zeros(means.shape[-1]), np.zeros(means.shape[-1])
    other_sizes = other_sizes[is_comparable]
    means = means[is_comparable]
    variances = within_sd[is_comparable] ** 2
    weights = (other_sizes / other_sizes.sum(1, keepdims=True))[:, None]
    difference = means[:, cluster] - (weights @ means)[:, 0]
    pooled_variance = (variances[:, cluster] + (weights @ variances)[:, 0]) / 2
    total_variance = pooled_variance.mean(0) + difference.var(0) + 1e-24
    mean_difference = difference.mean(0)
    return mean_difference / np.sqrt(total_variance), np.abs(mean_difference) / (difference.std(0) + 1e-12)


def summarize_clusters(
    aligned: AlignedLabels,
    population: PopulationParameters,
    alignment: np.ndarray,
    posterior: xr.Dataset,
    evidence: str,
    prob: float,
) -> pd.DataFrame:
    """Return the table of `Fit.clusters`, indexed by cluster and input.

    Args:
        aligned: the draws of the labels.
        population: the draws on the standardized scale, from which "separation" is computed.
        alignment: the matrices that align hidden units across draws.
        posterior: the draws in the user's units, from which the means and intervals are computed.
        evidence: the result of `assess_cluster_evidence`.
        prob: the probability of the intervals.
    """
    task_counts = np.bincount(aligned.partition, minlength=aligned.max_clusters)
    is_occupied = aligned.sizes > 0
    means = transform_vectors(aligned.relabel_clusters(population.cluster_means), alignment)
    within_sd = aligned.relabel_clusters(population.within_covariance.compute_sd(alignment))
    is_listed = (task_counts > 0) | (is_occupied.mean(0) > _MIN_OCCUPANCY_PROBABILITY)
    tables = {}
    for cluster in np.flatnonzero(is_listed):
        draws = posterior.isel(cluster=cluster).stack(sample=("chain", "draw")).isel(sample=is_occupied[:, cluster])
        table = summarize_columns(draws["cluster_mean"].to_numpy().T, prob, posterior["input"].to_index())
        table.insert(0, "n_tasks", task_counts[cluster])
        table["spread"] = draws["cluster_sd"].mean("sample").to_numpy() if "cluster_sd" in draws else 0.0
        separation, z_score = _compare_with_other_clusters(int(cluster), aligned.sizes, means, within_sd)
        table["separation"] = separation.round(12)
        is_large = np.abs(separation) > _MIN_INPUT_SEPARATION
        table["separates"] = is_large & (z_score > _MIN_INPUT_Z_SCORE) & (evidence != "weak")
        tables[cluster] = table
    return pd.concat(tables, names=["cluster"]).assign(evidence=evidence)


def summarize_gates(
    aligned: AlignedLabels, posterior: xr.Dataset, evidence: str, quantiles: list[float]
) -> pd.DataFrame:
    """Return the table of `Fit.gates`: odds ratios against cluster 0 in `posterior`, with the interval `quantiles`.

    An effect can be "clear" only if the `evidence` for clusters is, and its cluster in `aligned` is large enough.
    """
    tables = {}
    for cluster in range(1, aligned.max_clusters):
        log_odds_ratio = posterior["gate"].isel(cluster=cluster).to_numpy().reshape(len(aligned.sizes), -1)
        lower, median, upper = np.exp(np.quantile(log_odds_ratio, [quantiles[0], 0.5, quantiles[1]], axis=0))
        positive_probability = (log_odds_ratio > 0).mean(0)
        excludes_zero = np.abs(positive_probability - 0.5) > _GATE_INTERVAL_PROBABILITY / 2
        task_count = np.count_nonzero(aligned.partition == cluster)
        is_clear_cluster = evidence == "clear" and task_count >= _MIN_CLUSTER_SIZE
        columns = {
            "odds_ratio": median,
            "lower": lower,
            "upper": upper,
            "p_above_1": positive_probability,
            "evidence": np.where(excludes_zero & is_clear_cluster, "clear", "weak"),
        }
        tables[cluster] = pd.DataFrame(columns, posterior["feature"].to_index())
    return pd.concat(tables, names=["cluster"])
