"""R-hat and effective sample size (ESS), of quantities that are invariant to cluster labels and hidden-unit signs.

Rank-normalized R-hat and ESS are too slow for every quantity of a large model. Batch means screen each group of
quantities, and ArviZ evaluates the worst.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from taskzoo.datasets.messages import mention_parameter
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws, compute_coclustering, count_cluster_sizes
from taskzoo.inference.findings import Finding
from taskzoo.inference.result.population import MAX_CORRELATED_INPUTS, PopulationParameters
from taskzoo.models.hidden import compute_linear_predictor

MAX_R_HAT = 1.01
MIN_ESS = 400
#: An event is rare if it, or its complement, has a lower probability.
_RARE_PROBABILITY = 0.05
_RARE_VARIANCE = _RARE_PROBABILITY * (1 - _RARE_PROBABILITY)
#: The maximum difference between two chains' estimates of the probability of a rare event.
_MAX_PROBABILITY_RANGE = 0.1
#: The number of quantities per group that the screen selects for ESS.
_ESS_CANDIDATE_COUNT = 12
#: The number that it selects for each of bulk R-hat (location) and folded R-hat (scale).
_R_HAT_CANDIDATE_COUNT = 4
_BATCHES_PER_CHAIN = 10
_MAX_PAIRED_TASKS = 500
#: The number of tasks whose clusters' gate coefficients are monitored.
_GATE_TASK_COUNT = 12
#: The number of rows at which a model with a hidden layer is monitored.
_PROBE_ROW_COUNT = 5
_QUANTITIES_PER_TILE = 1000


class ConvergenceStats(NamedTuple):
    """The worst diagnostics over one group of quantities."""

    name: str
    r_hat: float
    ess: float
    #: The largest difference between chains in the probability of a rare event.
    probability_range: float = 0.0

    @property
    def converged(self) -> bool:
        return self.r_hat <= MAX_R_HAT and self.ess >= MIN_ESS and self.probability_range <= _MAX_PROBABILITY_RANGE


def compute_r_hat_and_ess(
    values: Float[np.ndarray, "chain draw quantity"], is_indicator: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return ArviZ's R-hat and ESS of each quantity in `values`. A single chain is split into halves.

    Both are rank-normalized, unless `is_indicator` says that the values are 0 or 1.
    """
    from arviz_stats.base import array_stats

    if len(values) == 1:
        values = values[0, : values.shape[1] // 2 * 2].reshape(2, -1, values.shape[2])
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = array_stats.rhat(values, 0, 1, method="split" if is_indicator else "rank")
        ess = array_stats.ess(values, 0, 1, method="mean" if is_indicator else "bulk")
    return np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf), np.nan_to_num(ess)


def find_varying(values: np.ndarray) -> np.ndarray:
    """Return a mask of the quantities that vary along axis 0 of `values` by more than rounding error."""
    return ~(np.ptp(values, axis=0) <= 1e-12 * np.abs(values).max(0))


def _split_into_batches(values: np.ndarray, chain_count: int) -> np.ndarray:
    """Return `values` with the draw axis split into (batch, draw). No batch spans two chains."""
    by_chain = values.reshape(chain_count, len(values) // chain_count, *values.shape[1:])
    batch_count = min(_BATCHES_PER_CHAIN, by_chain.shape[1])
    batch_size = by_chain.shape[1] // batch_count
    return by_chain[:, : batch_size * batch_count].reshape(chain_count * batch_count, batch_size, *values.shape[1:])


def _compute_half_chain_means(batch_means: np.ndarray, chain_count: int) -> np.ndarray:
    chains = np.split(batch_means, chain_count)
    return np.array([half.mean(0) for chain in chains for half in np.array_split(chain, 2)])


def _compute_screening_scores(
    values: Float[np.ndarray, "draw quantity"], chain_count: int
) -> Float[np.ndarray, "3 quantity"]:
    """Return proxies for 1 / ESS, bulk R-hat and folded R-hat.

    These are the relative variances of the batch means, of the half-chains' locations and of their scales.
    """
    # Folded R-hat uses normal scores of the absolute deviation. Its square root is similar, and needs no sort.
    folded = np.sqrt(np.abs(values - values.mean(0)))
    batch_means = _split_into_batches(values, chain_count).mean(1)
    folded_batch_means = _split_into_batches(folded, chain_count).mean(1)
    variance = values.var(0)
    folded_variance = np.maximum(folded.var(0), np.finfo(float).tiny)
    ess_score = batch_means.var(0) / variance
    location_score = _compute_half_chain_means(batch_means, chain_count).var(0) / variance
    scale_score = _compute_half_chain_means(folded_batch_means, chain_count).var(0) / folded_variance
    return np.stack([ess_score, location_score, scale_score])


def _diagnose_continuous(name: str, values: np.ndarray, chain_count: int) -> ConvergenceStats:
    values = values.reshape(len(values), -1)
    if not np.isfinite(values).all():
        return ConvergenceStats(name, r_hat=np.inf, ess=0.0)
    varying = np.flatnonzero(find_varying(values))
    if not len(varying):
        return ConvergenceStats(name, r_hat=1.0, ess=np.inf)
    tiles = np.split(varying, range(_QUANTITIES_PER_TILE, len(varying), _QUANTITIES_PER_TILE))
    scores = np.hstack([_compute_screening_scores(values[:, tile], chain_count) for tile in tiles])
    order = np.argsort(-scores)
    selected = np.union1d(order[0, :_ESS_CANDIDATE_COUNT], order[1:, :_R_HAT_CANDIDATE_COUNT])
    candidates = values[:, varying[selected]]
    r_hat, ess = compute_r_hat_and_ess(candidates.reshape(chain_count, -1, len(selected)))
    return ConvergenceStats(name, r_hat=r_hat.max(), ess=ess.min())


def _diagnose_events(name: str, occurred: Bool[np.ndarray, "draw event"], chain_count: int) -> ConvergenceStats:
    """Return the diagnostics of indicator variables.

    A rare event needs only the standard error of an event of probability `_RARE_PROBABILITY` at `MIN_ESS`, so its
    ESS is scaled up by the ratio of their variances.
    """
    indicators = occurred[:, occurred.any(0) & ~occurred.all(0)].astype(float)
    if not indicators.size:
        return ConvergenceStats(name, r_hat=1.0, ess=np.inf)
    by_chain = indicators.reshape(chain_count, -1, indicators.shape[1])
    r_hat, ess = compute_r_hat_and_ess(by_chain, is_indicator=True)
    variance = indicators.var(0)
    ess *= np.maximum(_RARE_VARIANCE / variance, 1)
    is_rare = variance < _RARE_VARIANCE
    probability_range = np.ptp(by_chain.mean(1), axis=0)
    return ConvergenceStats(
        name,
        r_hat=r_hat[~is_rare].max(initial=1.0),
        ess=ess.min(),
        probability_range=probability_range[is_rare].max(initial=0.0),
    )


def _screen_task_pairs(
    labels: Int[np.ndarray, "draw task"], max_clusters: int, chain_count: int
) -> Bool[np.ndarray, "draw pair"]:
    """Return the co-clustering indicators of the pairs of tasks with the worst proxies for ESS and for R-hat."""
    paired_tasks = np.linspace(0, labels.shape[1] - 1, _MAX_PAIRED_TASKS).astype(int)
    labels = labels[:, np.unique(paired_tasks)]
    first, second = np.triu_indices(labels.shape[1], 1)
    matrices = (compute_coclustering(batch, max_clusters) for batch in _split_into_batches(labels, chain_count))
    pair_means = [matrix[first, second] for matrix in matrices]
    batch_means = np.array(pair_means)
    probability = batch_means.mean(0)
    variance = probability * (1 - probability)
    floored_variance = np.maximum(variance, _RARE_VARIANCE)
    ess_score = batch_means.var(0) / floored_variance
    r_hat_score = _compute_half_chain_means(batch_means, chain_count).var(0) / floored_variance
    worst_by_ess = np.argsort(-ess_score)[: 2 * _ESS_CANDIDATE_COUNT]
    worst_by_r_hat = np.argmax(r_hat_score * (variance >= _RARE_VARIANCE))
    selected = np.append(worst_by_ess, worst_by_r_hat)
    first_labels = labels[:, first[selected]]
    return first_labels == labels[:, second[selected]]


def _predict_probe_rows(problem: Problem, draws: Draws, population: PopulationParameters) -> np.ndarray:
    """Return each task's linear predictor at a few rows. With a hidden layer, only predictions are identified."""
    assert population.hidden is not None
    x = np.reshape(problem.rows.x, (len(problem.rows.x), -1))
    row_indices = np.asarray(problem.rows.flat_row_index)
    probes = np.linspace(0, len(row_indices) - 1, min(_PROBE_ROW_COUNT, len(row_indices))).astype(int)
    probe_x = x[:, row_indices[probes]]
    eta = compute_linear_predictor(
        probe_x.T, np.moveaxis(draws.coef, 0, -1), hidden=problem.model.hidden, hidden_weights=population.hidden.T
    )
    return np.moveaxis(eta, -1, 0)


def _collect_linear_quantities(
    problem: Problem, draws: Draws, population: PopulationParameters
) -> dict[str, np.ndarray]:
    """Return, by display name, the monitored quantities that are identified only without a hidden layer."""
    quantities = {"coefficients": draws.coef, "population means": population.mean}
    if problem.structure.effect_rank:
        sd = population.total_covariance.compute_sd()
        correlated_inputs = np.argsort(-sd.mean(0))[:MAX_CORRELATED_INPUTS]
        selection = correlated_inputs[None, :, None] == np.arange(sd.shape[1])
        correlations = population.total_covariance.compute_correlations(selection.astype(float))
        quantities |= {"population standard deviations": sd, "population correlations": correlations}
    if population.field_covariance is not None:
        quantities["the coupling of tasks"] = population.field_covariance.compute_sd()
    if problem.structure.factor_symmetry == "permute":
        # Fourth powers distinguish rotations of the loadings, which the covariance does not.
        quantities["loadings"] = (population.loadings**4).sum(-1)
    if population.feature_effects is not None:
        quantities["effects of task features"] = population.feature_effects
    return quantities


def diagnose_convergence(
    problem: Problem, draws: Draws, population: PopulationParameters, log_density: np.ndarray, chains: int
) -> list[ConvergenceStats]:
    """Return the diagnostics of each group of monitored quantities of `problem`.

    `draws`, `population` and `log_density` hold `chains` chains of equal length, concatenated on axis 0.
    """
    quantities = {"the log density": log_density, "shared coefficients": population.shared, "noise": population.noise}
    if population.hidden is None:
        quantities |= _collect_linear_quantities(problem, draws, population)
    else:
        quantities["tasks' predictions"] = _predict_probe_rows(problem, draws, population)
    if population.gate is not None:
        centered_gate = population.gate - population.gate.mean(1, keepdims=True)
        quantities["gates"] = np.take_along_axis(centered_gate, draws.labels[:, :_GATE_TASK_COUNT, None], 1)
    quantities |= {name: values for name, values in population.latents.items() if values.ndim == 1}
    diagnostics = [_diagnose_continuous(name, values, chains) for name, values in quantities.items()]
    max_clusters = problem.structure.max_clusters
    if max_clusters > 1 and problem.n_tasks > 1:
        cluster_counts = (count_cluster_sizes(draws.labels, max_clusters) > 0).sum(1, keepdims=True)
        exceeds_count = cluster_counts > np.arange(1, max_clusters)
        diagnostics.append(_diagnose_events("the number of clusters", exceeds_count, chains))
        same_cluster = _screen_task_pairs(draws.labels, max_clusters, chains)
        diagnostics.append(_diagnose_events("co-clustering", same_cluster, chains))
    return diagnostics


def report_convergence_failures(diagnostics: list[ConvergenceStats]) -> list[Finding]:
    """Return the "r_hat" and "ess" findings, if any, for `diagnostics`."""
    findings = []
    unmixed = [
        stats for stats in diagnostics if stats.r_hat > MAX_R_HAT or stats.probability_range > _MAX_PROBABILITY_RANGE
    ]
    if unmixed:
        worst = max(unmixed, key=lambda stats: stats.r_hat)
        if worst.r_hat > MAX_R_HAT:
            detail = f"R-hat {worst.r_hat:.3f}"
        else:
            detail = f"probabilities {worst.probability_range:.2f} apart"
        message = f"Chains disagree on {', '.join(stats.name for stats in unmixed)} (at worst {detail})."
        remedy = (
            "Raise "
            + mention_parameter("draws", "draws= and warmup= in tz.NUTS()")
            + ". If they still disagree, the posterior has separate modes: try fewer clusters or units, tied=True, or "
            + mention_parameter("on", "on=")
            + "."
        )
        findings.append(Finding("failure", "r_hat", message, remedy))
    worst = min(diagnostics, key=lambda stats: stats.ess)
    if worst.ess < MIN_ESS:
        message = f"Only {worst.ess:.0f} effective draws of {worst.name}, where {MIN_ESS} are needed."
        remedy = "Raise " + mention_parameter("draws", "draws= in tz.NUTS()") + "."
        findings.append(Finding("failure", "ess", message, remedy))
    return findings
