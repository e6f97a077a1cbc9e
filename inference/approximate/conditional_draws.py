"""Draws of the task-level variables, conditional on draws of the population parameters, one minibatch at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int

from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.density.joint import ConditionalGaussianModel
from taskzoo.inference.density.marginal import ObjectiveOptions, evaluate_marginal_model
from taskzoo.inference.density.problem import Problem, build_gram
from taskzoo.inference.density.row_blocks import build_expansion, differentiate_log_kernel
from taskzoo.inference.density.task_likelihood import TaskLikelihood
from taskzoo.inference.draws import TASK_AXES, Draws, take_first_tasks
from taskzoo.inference.runtime.compilation import jit_to_numpy
from taskzoo.inference.runtime.control_flow import index_tree, select_tree
from taskzoo.inference.runtime.parallel import map_draws, map_in_threads, precompile_map_draws
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.runtime.random import make_keys, wrap_key

#: With the independence sampler, this many minibatches estimate the log density of each draw, which needs quadrature.
_DENSITY_BATCH_COUNT = 8
_METROPOLIS_STEPS_PER_DRAW = 2
_WARMUP_DRAW_COUNT = 5
_CHUNK_SIZE = 20

type Stats = dict[str, Any]


def _compute_modes(fixed: tuple[Problem, ObjectiveOptions], vector: Array) -> tuple[Draws, Stats]:
    problem, options = fixed
    evaluation = evaluate_marginal_model(problem, vector, None, options)
    stats = {"lp": evaluation.log_likelihood + evaluation.log_prior, "log_likelihood": evaluation.log_likelihood}
    if "leftover" in evaluation.mixture_sites:
        stats["leftover"] = evaluation.mixture_sites["leftover"]
    return evaluation.draw, stats


def _compute_stats(fixed: tuple[Problem, ObjectiveOptions], vector: Array) -> Stats:
    _, stats = _compute_modes(fixed, vector)
    return stats


def _sample_conditional(
    fixed: tuple[Problem, ObjectiveOptions, Array], keyed_vector: tuple[Array, Array]
) -> tuple[Draws, Stats]:
    """Return a draw or, if `at_modes`, the modes. The statistics need the modes, so one program computes both.

    The statistics come from the deterministic density that was optimized, even if the draw uses importance sampling.
    """
    problem, options, at_modes = fixed
    vector, key = keyed_vector
    modes, stats = _compute_modes((problem, options), vector)
    draw = evaluate_marginal_model(problem, vector, wrap_key(key), options).draw
    return select_tree(at_modes, modes, draw), stats


class _SamplerState(NamedTuple):
    labels: Int[Array, " task"]
    #: The random effects, whitened by the Gaussian proposal.
    noise: Float[Array, "effect task"]


class _Candidate(NamedTuple):
    state: _SamplerState
    random_effects: Float[Array, "effect task"]
    coef: Float[Array, "input task"]
    #: The log ratio of the target density to the proposal density, up to a constant.
    log_weight: Float[Array, " task"]


@jit_to_numpy
def _run_independence_sampler(problem: Problem, options: ObjectiveOptions, vectors: Array, key: Array) -> Draws:
    """Return a draw for each of `vectors` by independence Metropolis-Hastings, which needs few passes over the rows.

    Each task's proposal comes from the Taylor expansion of its log likelihood at its mode. Its `_SamplerState` carries
    over from one vector to the next. The distribution of that state depends only weakly on the vector, because the
    proposal absorbs most of the vector's effect, and with many tasks the vector has a small posterior variance.
    """
    mean_vector = vectors.mean(0)
    mode = evaluate_marginal_model(problem, mean_vector, None, options).draw
    population, _ = problem.constrain_population(mean_vector, None)
    eta = TaskLikelihood(problem, population).compute_linear_predictor(mode.coef.T)
    expansion = build_expansion(eta, *differentiate_log_kernel(problem.model.resolved_likelihood, problem.rows, eta))
    problem = replace(problem, expansion=expansion, gram=build_gram(problem.rows, expansion))

    def sample_draw(state: _SamplerState, keyed_vector: tuple[Array, Array]) -> tuple[_SamplerState, Draws]:
        vector, key = keyed_vector
        label_key, noise_key, accept_key = random.split(key, 3)
        model = ConditionalGaussianModel(problem, vector, None)
        (log_weights, base_mean, deviations), _ = problem.constrain_mixture_latents(model.distribution, vector)
        messages = model.compute_all_messages()
        cluster_means = base_mean + deviations
        log_evidence = model.compute_cluster_log_evidence(messages.message, cluster_means).T
        step_count = _METROPOLIS_STEPS_PER_DRAW
        proposals = _SamplerState(
            labels=random.categorical(label_key, log_evidence + log_weights, shape=(step_count, problem.n_tasks)),
            noise=random.normal(noise_key, (step_count, *state.noise.shape)),
        )

        def evaluate_candidate(state: _SamplerState) -> _Candidate:
            task_means = model.gather_by_task(cluster_means.T, state.labels)
            u = model.select_by_label(messages, state.labels).transform_noise(task_means, state.noise)
            coef = model.compute_coefficients(state.labels, task_means, u)
            return _Candidate(state, u, coef, log_weight=model.likelihood.compute_log_likelihood_residual(coef))

        # Candidate 0 is the current state, evaluated under the new vector.
        states = jax.tree.map(lambda old, new: jnp.concatenate([old[None], new]), state, proposals)
        candidates = lax.map(evaluate_candidate, states)
        uniforms = random.uniform(accept_key, proposals.labels.shape)
        current = index_tree(candidates, 0)
        for step in range(step_count):
            proposal = index_tree(candidates, step + 1)
            is_accepted = jnp.log(uniforms[step]) < proposal.log_weight - current.log_weight
            current = select_tree(is_accepted, proposal, current)
        return current.state, Draws(
            global_latents=vector[: problem.structure.layout.global_count],
            task_latents=mode.task_latents,
            base_mean=base_mean,
            cluster_deviations=deviations,
            labels=current.state.labels,
            random_effects=current.random_effects.T,
            coef=current.coef.T,
        )

    vectors = jnp.concatenate([vectors[:_WARMUP_DRAW_COUNT], vectors])
    initial_state = _SamplerState(mode.labels, jnp.zeros_like(mode.random_effects.T))
    _, draws = lax.scan(sample_draw, initial_state, (vectors, random.split(wrap_key(key), len(vectors))))
    return draws.take(slice(_WARMUP_DRAW_COUNT, None))


def _dispatch_batch(
    batches: Minibatches,
    index: int,
    options: ObjectiveOptions,
    keyed_vectors: tuple[np.ndarray, np.ndarray],
    *,
    at_modes: bool,
    map_program: Callable[..., Any],
    run_sampler: Callable[..., Any],
) -> tuple[Draws, Stats | None]:
    """Return the draws of minibatch `index`, and their statistics if this minibatch estimates them.

    `map_program` and `run_sampler` are `map_draws` and `_run_independence_sampler`, or their precompiling counterparts,
    so that precompilation and execution select the same programs and arguments.
    """
    problem = batches.problems[index]
    vectors, keys = keyed_vectors
    if batches.is_split and at_modes:
        return map_program(_compute_modes, (problem, options), vectors, chunk=1)
    if batches.is_split and not (problem.is_conjugate or problem.structure.layout.task_latent_count):
        stats = None
        if index < _DENSITY_BATCH_COUNT:
            stats = map_program(_compute_stats, (problem, options), vectors, chunk=_CHUNK_SIZE)
        return run_sampler(problem, options, vectors, keys[0]), stats
    return map_program(_sample_conditional, (problem, options, at_modes), keyed_vectors, chunk=_CHUNK_SIZE)


def precompile_task_sampler(batches: Minibatches, options: ObjectiveOptions, draw_count: int) -> None:
    """Start compiling `sample_task_parameters` for `batches`, options like `options`, and `draw_count` draws."""
    vectors = np.zeros((draw_count, batches.full_problem.structure.marginal_latent_count))
    keys = make_keys(np.random.default_rng(0), draw_count)
    _dispatch_batch(
        batches,
        0,
        options,
        (vectors, keys),
        at_modes=False,
        map_program=precompile_map_draws,
        run_sampler=_run_independence_sampler.precompile,
    )


def _merge_batches(batches: Minibatches, sample_batch: Callable[[int], Draws], progress: Progress) -> Draws:
    """Return the draws of all tasks of this process, given `sample_batch(index)` for the draws of one minibatch."""
    task_count = sum(map(len, batches.task_indices))

    def allocate_like(array: np.ndarray, task_axis: int) -> np.ndarray:
        return np.empty((*array.shape[:task_axis], task_count, *array.shape[task_axis + 1 :]), array.dtype)

    first = sample_batch(0)
    merged = first._replace(**{name: allocate_like(getattr(first, name), axis) for name, axis in TASK_AXES.items()})

    def store_batch(index: int) -> None:
        draws = sample_batch(index) if index else first
        task_indices = batches.task_indices[index]
        for name, axis in TASK_AXES.items():
            getattr(merged, name).swapaxes(1, axis)[:, task_indices] = getattr(draws, name).swapaxes(1, axis)
        progress.advance()

    with progress.stage("Sampling tasks", len(batches.problems), delay=5):
        map_in_threads(store_batch, range(len(batches.problems)))
    return merged


def sample_task_parameters(
    batches: Minibatches,
    batch_options: list[ObjectiveOptions],
    vectors: Float[np.ndarray, "draw parameter"],
    rng: np.random.Generator | None,
    progress: Progress,
) -> tuple[Draws, Stats]:
    """Return a draw of all tasks of `batches` for each of `vectors`, and the log densities under `batch_options`.

    If `rng` is None, each task gets its most probable cluster and its posterior mode in that cluster instead.
    `progress` shows the stage.
    """
    processes = batches.processes
    at_modes = rng is None
    rng = processes.spawn_local_rng(rng or np.random.default_rng(0))
    keys = [make_keys(rng, len(vectors)) for _ in batches.problems]
    batch_stats: list[Stats | None] = [None] * len(keys)

    def sample_batch(index: int, progress: Progress | None = None) -> Draws:
        draws, batch_stats[index] = _dispatch_batch(
            batches,
            index,
            batch_options[index],
            (vectors, keys[index]),
            at_modes=at_modes,
            map_program=partial(map_draws, progress=progress),
            run_sampler=_run_independence_sampler,
        )
        return take_first_tasks(draws, len(batches.task_indices[index]))

    if batches.is_split:
        draws = _merge_batches(batches, sample_batch, progress)
    else:
        with progress.stage("Sampling tasks", len(vectors), delay=5):
            draws = sample_batch(0, progress)
    stats = jax.tree.map(lambda *estimates: np.mean(estimates, 0), *filter(None, batch_stats))
    return processes.all_gather_draws(draws), processes.all_mean(stats)
