"""The marginal and joint densities against a dense multivariate normal, and their gradients against differences."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import integrate, stats
from scipy.linalg import solve_triangular

import taskzoo as tz
from taskzoo.inference.density import joint, marginal
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.gaussian import batched_linalg
from taskzoo.inference.gaussian.convolution import convolve_potential
from taskzoo.inference.gaussian.potential import GaussianPotential
from taskzoo.inference.mcmc.conditional_kernel import ConditionalKernel
from taskzoo.models.standardized import StandardizedData

pytestmark = pytest.mark.usefixtures("float64")

P = tz.priors
Gaussian = tz.likelihoods.Gaussian
MODELS = {
    "independent": tz.Model(P.Independent()),
    "pooled": tz.Model(P.Pooled(), Gaussian("sd")),
    "shared mean": tz.Model(P.SharedMean()),
    "task features": tz.Model(P.TaskFeatures(covariance="diagonal")),
    "clusters": tz.Model(P.Clusters(3)),
    "clusters on one input": tz.Model(P.Clusters(2, on=["x0"], shift=True)),
    "gated, linear layer": tz.Model(P.Gated(2, tied=True), hidden=tz.HiddenLayer(2, "linear")),
    "tanh layer": tz.Model(P.SharedMean(), hidden=tz.HiddenLayer(2)),
    "process": tz.Model(P.DirichletProcess(on=["x1"], truncation=3)),
    "subspace": tz.Model(P.Subspace(3)),
    "process over factors": tz.Model(P.DirichletProcess(rank=2, scatter=True, covariance="diagonal", truncation=3)),
    "wide subspace": tz.Model(P.Subspace(2)),
    "wide process": tz.Model(P.DirichletProcess(rank=2, scatter=True, covariance="diagonal", truncation=3)),
    "large full covariance": tz.Model(P.SharedMean()),
}
MODELS_WITH_TASK_LATENTS = {
    "noise per task": tz.Model(P.SharedMean(), Gaussian("per_task")),
    "sparse sources": tz.Model(P.SparseSources(2)),
    "wide sparse sources": tz.Model(P.SparseSources(2), Gaussian("per_task")),
}
#: By the first word of a case's name: more inputs than any task has rows, or enough to use LAPACK. The default is 2.
QUICK_CASES = ("shared mean", "clusters", "wide subspace")
INPUT_COUNTS = {"wide": 45, "large": 25}
TASK_COUNT = 4
LABELS = np.array([0, 1, 0, 1])
#: An unconstrained value that maps to a scale of practically zero.
VANISHING_SCALE = -3.5
MAX_DIRECTIONS = 32

#: These programs run on small arrays, so their cost is almost all compilation.
jit_unoptimized = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class Parameters(NamedTuple):
    """The constrained parameters of a model, as NumPy arrays."""

    population: Any
    site_values: dict[str, np.ndarray]
    log_prior: np.ndarray
    log_weights: np.ndarray
    #: In the coordinates of the mixture's base.
    cluster_means: np.ndarray
    mixture_log_prior: np.ndarray


class Case(NamedTuple):
    problem: Problem
    rows: StandardizedData
    #: Maps the vector of the marginal density and, optionally, the task latents to `Parameters`.
    constrain: Callable[..., Parameters]


def make_unbalanced_data(input_count=2):
    """Return unbalanced tasks in shuffled rows, one with fewer rows than inputs, and an extra constant input."""
    rng = np.random.default_rng(0)
    task = rng.permutation(np.repeat(np.arange(TASK_COUNT), [1, 2, 7, 40]))
    x = np.column_stack([rng.normal(3, 2, (len(task), input_count)), np.full(len(task), 5.0)])
    return tz.TaskData.from_arrays(
        x,
        rng.normal(10, 4, len(task)),
        task,
        shared=rng.normal(size=(len(task), 2)),
        task_features=rng.normal(size=TASK_COUNT)[task],
        columns={"sd": rng.uniform(2, 5, len(task))},
    )


def build_case(model, data):
    model = model.resolve(data)
    rows = model.standardized(data)
    problem = Problem.build(model, rows)

    @jit_unoptimized
    def compute_parameters(vector, task_latents):
        population, latents = problem.constrain_population(vector, task_latents)
        mixture_values, mixture_latents = problem.constrain_mixture_latents(population.distribution, vector)
        log_weights, base_mean, deviations = mixture_values
        return Parameters(
            population=population,
            site_values=latents.values,
            log_prior=latents.log_prior + (0 if task_latents is None else latents.task_log_prior.sum()),
            log_weights=log_weights,
            cluster_means=base_mean + deviations,
            mixture_log_prior=mixture_latents.log_prior,
        )

    def constrain(vector, task_latents=None):
        # The joint density has no mixture latents, and its reference does not read their values.
        padded = np.zeros(problem.structure.marginal_latent_count)
        padded[: len(vector)] = vector
        has_task_latents = task_latents is not None and task_latents.size > 0
        return jax.tree.map(np.asarray, compute_parameters(padded, task_latents if has_task_latents else None))

    return Case(problem, rows, constrain)


@cache
def get_case(name):
    data = make_unbalanced_data(INPUT_COUNTS.get(name.split(" ")[0], 2))
    return build_case((MODELS | MODELS_WITH_TASK_LATENTS)[name], data)


def compute_row_terms(case, population):
    """Return each row's features, prior mean and noise variance."""
    rows = case.rows
    distribution = population.distribution
    features = rows.x
    if population.hidden is not None:
        units = rows.x @ population.hidden.T
        features = np.column_stack([rows.x[:, 0], units if case.problem.model.hidden.is_linear else np.tanh(units)])
    coef = distribution.mean
    if distribution.trend is not None:
        coef = coef + (rows.tasks.features @ distribution.trend)[rows.task_index]
    noise = np.broadcast_to(population.noise, TASK_COUNT)[rows.task_index] * rows.row_parameter
    return features, (features * coef).sum(1) + rows.shared_x @ population.shared, noise**2


def compute_row_covariance(case, distribution, features, cluster):
    """Return the rows' covariance due to the tasks' random effects, if every task is in `cluster`."""
    task_index = case.rows.task_index
    covariance = np.zeros((len(features), len(features)))
    if distribution.factor is not None:
        design = features @ (distribution.factor[cluster] if distribution.factor.ndim == 3 else distribution.factor)
        if distribution.source_scale is not None:
            design = design * distribution.source_scale[task_index]
        covariance += design @ design.T
    if distribution.scale is not None:
        covariance += (features * distribution.scale**2) @ features.T
    return (task_index[:, None] == task_index) * covariance


def compute_conditional_log_densities(residual, covariance):
    """Return the log density of each element of `residual` given those before it, under N(0, `covariance`)."""
    cholesky = np.linalg.cholesky(covariance)
    whitened = solve_triangular(cholesky, residual, lower=True, check_finite=False)
    return -0.5 * (whitened**2 + np.log(2 * np.pi)) - np.log(cholesky.diagonal())


def compute_dense_marginal(case, vector):
    parameters = case.constrain(vector)
    distribution = parameters.population.distribution
    features, mean, noise_variance = compute_row_terms(case, parameters.population)
    log_evidence = np.zeros((TASK_COUNT, distribution.max_clusters))
    for cluster in range(distribution.max_clusters):
        residual = case.rows.y - mean
        if distribution.mixture is not None:
            residual -= features @ (distribution.mixture.base @ parameters.cluster_means[cluster])
        covariance = compute_row_covariance(case, distribution, features, cluster) + np.diag(noise_variance)
        row_log_densities = compute_conditional_log_densities(residual, covariance)
        log_evidence[:, cluster] = np.bincount(case.rows.task_index, row_log_densities)
    log_likelihood = np.logaddexp.reduce(log_evidence + parameters.log_weights, axis=1).sum()
    return log_likelihood + parameters.log_prior + parameters.mixture_log_prior


def compute_dense_joint(case, labels, vector):
    """Return the log joint density at `vector`, which holds the global latents followed by the task latents."""
    global_count = case.problem.structure.layout.global_count
    parameters = case.constrain(vector[:global_count], vector[global_count:].reshape(-1, TASK_COUNT))
    distribution = parameters.population.distribution
    features, mean, noise_variance = compute_row_terms(case, parameters.population)
    row_labels = labels[case.rows.task_index]
    covariance = np.diag(noise_variance)
    for cluster in set(labels):
        covariance += (row_labels == cluster) * compute_row_covariance(case, distribution, features, cluster)
    log_prior = parameters.log_prior
    if distribution.mixture is not None:
        design = features @ distribution.mixture.base
        covariance += (row_labels[:, None] == row_labels) * (design @ design.T)
        if distribution.mixture.level_scale is not None:
            covariance += (design * distribution.mixture.level_scale**2) @ design.T
        if isinstance(case.problem.model.prior, P.Gated):
            log_prior = log_prior + parameters.log_weights[np.arange(TASK_COUNT), labels].sum()
    return log_prior + compute_conditional_log_densities(case.rows.y - mean, covariance).sum()


def assert_gradient(gradient, function, vector, step=5e-4):
    """Compare `gradient` with central differences of fourth order of `function` at `vector`.

    Each coordinate enters exactly one directional derivative. Above `MAX_DIRECTIONS` coordinates, several share one.
    """

    def compute_difference(offset):
        return float(function(vector + offset)) - float(function(vector - offset))

    direction_count = min(len(vector), MAX_DIRECTIONS)
    is_in_direction = np.arange(len(vector)) % MAX_DIRECTIONS == np.arange(direction_count)[:, None]
    directions = is_in_direction * np.random.default_rng(0).uniform(1, 1.5, len(vector))
    differences = [8 * compute_difference(offset) - compute_difference(2 * offset) for offset in step * directions]
    np.testing.assert_allclose(directions @ gradient, np.array(differences) / (12 * step), rtol=1e-6, atol=1e-7)


@cache
def find_scale_indices(name):
    """Return the indices of the latents that increase the random effects' variance, and check that it can vanish."""
    case = get_case(name)
    latent_count = case.problem.structure.layout.global_count
    task_latents = np.zeros((case.problem.structure.layout.task_latent_count, TASK_COUNT))

    def compute_total_variance(vector):
        distribution = case.constrain(vector, task_latents).population.distribution
        arrays = [distribution.scale] if distribution.sources else [distribution.scale, distribution.factor]
        return sum((array**2).sum() for array in arrays if array is not None)

    baseline = compute_total_variance(np.zeros(latent_count))
    increases = np.array([compute_total_variance(offset) - baseline for offset in 0.01 * np.eye(latent_count)])
    indices = np.flatnonzero(increases > 1e-8)
    if len(indices):
        assert compute_total_variance(np.full(latent_count, VANISHING_SCALE)) < 1e-12
    return indices


def assert_equal_value_and_gradient(name, log_density, dense_log_density, size, latent_count):
    """Compare at a random vector of length `size`, and again with vanishing scales.

    `dense_log_density` takes the first `latent_count` elements. The gradient must be zero in the others.
    """
    compute_value_and_gradient = jit_unoptimized(jax.value_and_grad(log_density, argnums=1))
    random_vector = np.random.default_rng(1).uniform(-1, 1, size)
    degenerate_vector = random_vector.copy()
    degenerate_vector[find_scale_indices(name)] = VANISHING_SCALE
    for vector in (random_vector, degenerate_vector):
        value, gradient = compute_value_and_gradient(get_case(name).problem, vector)
        np.testing.assert_allclose(value, dense_log_density(vector[:latent_count]), rtol=1e-9)
        latent_gradient, noise_gradient = np.split(np.asarray(gradient), [latent_count])
        assert_gradient(latent_gradient, dense_log_density, vector[:latent_count])
        np.testing.assert_allclose(noise_gradient, 0, atol=1e-7)


def mark_slow_cases(names):
    return [pytest.param(name, marks=() if name in QUICK_CASES else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", mark_slow_cases(MODELS))
def test_marginal_density_matches_dense_gaussian(name):
    case = get_case(name)
    assert case.problem.rows.is_wide == name.startswith("wide")
    size = case.problem.structure.marginal_latent_count
    assert_equal_value_and_gradient(
        name, marginal.compute_marginal_log_density, partial(compute_dense_marginal, case), size, latent_count=size
    )


@pytest.mark.parametrize("name", mark_slow_cases(MODELS | MODELS_WITH_TASK_LATENTS))
def test_joint_density_matches_dense_gaussian(name):
    case = get_case(name)
    labels = LABELS % case.problem.structure.max_clusters
    assert_equal_value_and_gradient(
        name,
        lambda problem, vector: joint.compute_joint_log_density(
            problem, joint.unflatten_state(problem, vector), labels
        ),
        partial(compute_dense_joint, case, labels),
        size=sum(np.prod(shape) for shape in joint.get_state_shapes(case.problem)),
        latent_count=ConditionalKernel().count_latents(case.problem),
    )


def test_marginal_density_with_noise_per_task_matches_quadrature():
    case = build_case(tz.Model(P.Pooled(), Gaussian("per_task")), make_unbalanced_data())
    vector = np.random.default_rng(0).uniform(-0.5, 0.5, case.problem.structure.marginal_latent_count)
    parameters = case.constrain(vector)
    _, mean, _ = compute_row_terms(case, parameters.population)
    residual = case.rows.y - mean
    noise = parameters.site_values["noise"]
    log_noise_sd = parameters.site_values["noise_spread"]

    def evaluate_integrand(z, task):
        task_residual = residual[case.rows.task_index == task]
        return stats.norm.pdf(z) * stats.norm.pdf(task_residual, 0, noise * np.exp(log_noise_sd * z)).prod()

    evidence = [integrate.quad(evaluate_integrand, -9, 12, (task,), epsabs=0)[0] for task in range(TASK_COUNT)]
    actual = jit_unoptimized(marginal.compute_marginal_log_density)(case.problem, vector)
    assert float(actual) - parameters.log_prior == pytest.approx(np.log(evidence).sum(), abs=2e-3)


# Using only `log_scale` gives the other outputs symbolic zero cotangents, for which the gradient has its own branch.
@pytest.mark.parametrize("outputs", [GaussianPotential._fields, ("log_scale",)], ids=["all", "log_scale"])
@pytest.mark.parametrize("factor_count", [1, 4], ids=["shared", "by task"])
def test_convolution_gradient_matches_finite_differences(factor_count, outputs):
    rng = np.random.default_rng(0)
    arguments = (
        rng.normal(size=(5, 3, 4)),
        rng.normal(size=(5, 4)),
        rng.normal(size=4),
        rng.normal(size=(5, 5, factor_count)),
        rng.uniform(0.5, 2, factor_count),
    )
    weights = GaussianPotential(rng.normal(size=(5, 5, 4)), rng.normal(size=(5, 4)), rng.normal(size=4))
    vector, unravel = ravel_pytree(arguments)

    def sum_outputs(vector):
        design, information_vector, log_scale, factor, noise = unravel(vector)
        potential = GaussianPotential(jnp.einsum("irn,jrn->ijn", design, design), information_vector, log_scale)
        message = convolve_potential(potential, factor, noise)
        return sum((getattr(weights, name) * getattr(message, name)).sum() for name in outputs)

    compute_value_and_gradient = jit_unoptimized(jax.value_and_grad(sum_outputs))
    _, gradient = compute_value_and_gradient(np.asarray(vector))
    assert_gradient(np.asarray(gradient), lambda point: compute_value_and_gradient(point)[0], np.asarray(vector))


@pytest.mark.parametrize("factor_count", [1, 1024], ids=["shared", "by task"])
def test_tiling_does_not_change_convolution_or_gradient(factor_count, monkeypatch):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(9, 3, 1024))
    weights = rng.normal(size=(9, 1024))
    potential = GaussianPotential(
        np.einsum("irn,jrn->ijn", design, design), rng.normal(size=(9, 1024)), rng.normal(size=1024)
    )
    factor = rng.normal(size=(9, 9, factor_count))
    noise = rng.uniform(0.5, 2, factor_count)

    def trace_and_run():
        def sum_outputs(potential, factor, noise):
            return convolve_potential(potential, factor, noise).evaluate_log(weights) @ weights[0]

        lowered = jit_unoptimized(jax.value_and_grad(sum_outputs, (0, 1, 2))).lower(potential, factor, noise)
        return lowered.as_text(), jax.tree.leaves(lowered.compile()(potential, factor, noise))

    tiled_program, tiled_results = trace_and_run()
    monkeypatch.setattr(batched_linalg, "_MAX_UNTILED_ELEMENTS", np.inf)
    untiled_program, untiled_results = trace_and_run()
    assert tiled_program != untiled_program
    for actual, expected in zip(tiled_results, untiled_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-9)
