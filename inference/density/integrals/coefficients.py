"""Marginalization of each task's coefficients under one Gaussian prior: coef = mean + factor u, with u ~ N(0, I)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.lax import optimization_barrier
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float, Int

from taskzoo.inference.density.integrals.quadrature import (
    build_coefficient_grid,
    sample_importance_nodes,
    weight_importance_nodes,
)
from taskzoo.inference.density.row_blocks import (
    RowBlocks,
    TaylorExpansion,
    compute_block_predictor,
    differentiate_log_kernel,
)
from taskzoo.inference.density.task_likelihood import TaskLikelihood
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.gaussian.messages import recover_noise

_MAX_NEWTON_STEPS = 200


class TaskIntegral(NamedTuple):
    """The result of marginalizing each task's variables. Compilation discards the fields that a caller ignores."""

    log_evidence: Float[Array, " task"]
    #: log p(row | the task's other rows, population).
    row_log_densities: Float[Array, "row block"]
    #: A posterior draw or, without a key, the mode within the most probable cluster.
    coef: Float[Array, "input task"]
    label: Int[Array, " task"]
    task_latents: Float[Array, "task_latent task"]
    #: The deviation of the task's cluster mean from the base mean. With `random_effects`, it determines `coef`.
    cluster_deviation: Float[Array, "base task"]
    random_effects: Float[Array, "effect task"]


class RetainedDraw(NamedTuple):
    """A posterior draw that replaces one importance draw, which makes the estimate of 1 / evidence unbiased."""

    u: Float[Array, "u task"]
    #: The tasks for which `u` is a draw from the component that is being integrated.
    mask: Bool[Array, " task"]


def fold_key(key: Array | None, index: Any) -> Array | None:
    """Return `random.fold_in(key, index)`, or None if `key` is None."""
    return None if key is None else random.fold_in(key, index)


def combine_components(
    rows: RowBlocks, components: TaskIntegral, log_weights: Float[Array, " component #task"], key: Array | None
) -> TaskIntegral:
    """Return the sum of `components`, which are stacked on axis 0, weighted by `exp(log_weights)`.

    Each task takes its draw from a component sampled with `key`, or from its most probable one if `key` is None.
    `rows` maps the tasks' weights to their rows.
    """
    log_joint = log_weights + components.log_evidence
    log_evidence = logsumexp(log_joint, axis=0)
    selected = jnp.argmax(log_joint, 0) if key is None else random.categorical(key, log_joint, axis=0)

    def select_component(values: Array) -> Array:
        mask = jnp.arange(len(log_joint))[:, None] == selected
        return jnp.where(mask if values.ndim == 2 else mask[:, None], values, 0).sum(0)

    # A leave-one-out density is the harmonic mean of the components' densities under their posterior probabilities.
    log_probabilities = rows.broadcast_to_rows(log_joint - log_evidence)
    return TaskIntegral(
        log_evidence=log_evidence,
        row_log_densities=-logsumexp(log_probabilities - components.row_log_densities, axis=0),
        coef=select_component(components.coef),
        label=select_component(components.label),
        task_latents=select_component(components.task_latents),
        cluster_deviation=select_component(components.cluster_deviation),
        random_effects=select_component(components.random_effects),
    )


def _build_integral(log_evidence: Array, row_log_densities: Array, coef: Array, u: Array) -> TaskIntegral:
    empty = jnp.zeros((0, len(log_evidence)))
    return TaskIntegral(
        log_evidence=log_evidence,
        row_log_densities=row_log_densities,
        coef=coef,
        label=jnp.zeros(len(log_evidence), int),
        task_latents=empty,
        cluster_deviation=empty,
        random_effects=u,
    )


def _marginalize_conjugate(
    likelihood: TaskLikelihood, mean: Array, factor: CovarianceFactor, key: Array | None
) -> TaskIntegral:
    rows = likelihood.rows
    potential = likelihood.potential.translate_origin(mean).compose_linear(factor)
    conditional = potential.compute_conditional()
    # Leaving a row out divides its residual and its variance by one minus its leverage.
    design = rows.gather_by_block(factor).multiply_transpose(likelihood.inputs)
    whitened_design = rows.gather_by_block(conditional).whiten(design)
    variance = (rows.row_parameter * rows.broadcast_to_rows(likelihood.noise)) ** 2
    leverage = (whitened_design**2).sum(0) / variance
    # XLA does not vectorize the logarithm below if it is fused with the sum above.
    one_minus_leverage = optimization_barrier(jnp.maximum(1 - leverage, 1e-15))
    residual = rows.y - likelihood.compute_linear_predictor(mean + factor.multiply(conditional.transform_noise()))
    log_densities = -0.5 * (
        jnp.log(2 * np.pi * variance / one_minus_leverage) + residual**2 / (variance * one_minus_leverage)
    )
    u = conditional.transform_noise(0.0 if key is None else random.normal(key, conditional.whitened_mean.shape))
    return _build_integral(
        potential.compute_log_evidence(), jnp.where(rows.mask, log_densities, 0), mean + factor.multiply(u), u
    )


def _evaluate_point_mass(likelihood: TaskLikelihood, coef: Array, u: Array) -> TaskIntegral:
    log_densities = likelihood.compute_row_log_likelihood(likelihood.compute_linear_predictor(coef))
    return _build_integral(likelihood.rows.sum_by_task(log_densities), log_densities, coef, u)


class NewtonIterate(NamedTuple):
    """An objective at one position. Independent problems can be batched on the last axis of every array."""

    value: Array
    #: The full Newton step, a pytree like the position.
    step: Any
    #: The measure of the size of `step` that is compared with the tolerance.
    error: Array
    auxiliary: Any = None


def maximize_damped_newton[P](
    evaluate: Callable[[P], NewtonIterate], start: P, tolerance: float
) -> tuple[P, NewtonIterate]:
    """Return the best position of a damped Newton iteration from `start`, and the result of `evaluate` there.

    The iteration ends when every `error` is at most `tolerance`. The step size is quartered after a step that decreases
    the value, and otherwise doubled up to 1. `evaluate` must not depend on values that are being differentiated.
    """
    evaluate = jax.jit(evaluate)

    def take_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, step_size, position, iterate = carry
        trial_position = jax.tree.map(lambda x, step: x + step_size * step, position, iterate.step)
        trial = evaluate(trial_position)
        is_accepted = (count == 0) | (trial.value >= iterate.value - 1e-9 * (1 + jnp.abs(iterate.value)))
        position, iterate = jax.tree.map(
            lambda new, old: jnp.where(is_accepted, new, old), (trial_position, trial), (position, iterate)
        )
        return count + 1, jnp.where(is_accepted, jnp.minimum(2 * step_size, 1.0), step_size / 4), position, iterate

    def should_continue(carry: tuple[Any, ...]) -> Array:
        count, _, _, iterate = carry
        return (count == 0) | ((count < _MAX_NEWTON_STEPS) & (iterate.error.max() > tolerance))

    # The first iteration takes a zero step to evaluate `start`, so that `evaluate` appears once in the program.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start))
    _, _, position, iterate = lax.while_loop(should_continue, take_step, (0, jnp.ones_like(zeros.value), start, zeros))
    return position, iterate


def _find_modes(
    likelihood: TaskLikelihood, mean: Array, factor: CovarianceFactor, *, differentiable: bool
) -> tuple[Array, Any, Any]:
    """Return each task's posterior mode in u, and the potential and Gaussian conditional of a Newton step there.

    With `differentiable`, they are accurate enough to be differentiated.
    """
    rows = likelihood.rows
    # The pass over the rows uses the basis of u or that of the coefficients, whichever has the lower dimension.
    operands: tuple[Array, Array, CovarianceFactor | None]
    offset = likelihood.compute_linear_predictor(mean)
    if factor.column_count < len(mean):
        operands = (rows.gather_by_block(factor).multiply_transpose(likelihood.inputs), offset, None)
    else:
        operands = (likelihood.inputs, offset, factor)

    @jax.jit
    def expand_posterior(u: Array, design: Array, offset: Array, factor: CovarianceFactor | None) -> tuple[Any, Any]:
        coordinates = u if factor is None else factor.multiply(u)
        eta = offset + compute_block_predictor(design, rows.broadcast_to_rows(coordinates))
        value, gradient, negative_hessian = differentiate_log_kernel(
            likelihood.problem.model.resolved_likelihood, rows, eta
        )
        potential = rows.build_potential(design, TaylorExpansion(negative_hessian, gradient, value))
        potential = potential if factor is None else potential.compose_linear(factor)
        potential = potential._replace(
            information_vector=potential.information_vector - u, log_scale=potential.log_scale - 0.5 * (u**2).sum(0)
        )
        return potential, potential.compute_conditional()

    def evaluate_iterate(u: Array) -> NewtonIterate:
        potential, conditional = expand_posterior(u, *constant_operands)
        return NewtonIterate(
            value=potential.log_scale,
            step=conditional.transform_noise(),
            # The squared Newton decrement.
            error=(conditional.whitened_mean**2).sum(0),
            auxiliary=(potential, conditional),
        )

    constant_operands = lax.stop_gradient(operands)
    start = jnp.zeros((factor.column_count, mean.shape[1]))
    u, iterate = maximize_damped_newton(evaluate_iterate, start, tolerance=1e-10 if differentiable else 1e-2)
    if not differentiable:
        return u + iterate.step, *iterate.auxiliary
    # By the implicit function theorem, one Newton step from the mode has the derivative of the mode itself.
    _, conditional = expand_posterior(u, *operands)
    mode = u + conditional.transform_noise()
    return mode, *expand_posterior(mode, *operands)


def marginalize_coefficients(
    likelihood: TaskLikelihood,
    mean: Float[Array, "input task"],
    factor: CovarianceFactor,
    key: Array | None,
    retained: RetainedDraw | None,
    *,
    low_order_quadrature: bool = False,
) -> TaskIntegral:
    """Return the integral of `likelihood` over coefficients distributed as N(`mean`, `factor` `factor`').

    A conjugate likelihood is integrated exactly. Any other uses adaptive quadrature if `key` is None, and otherwise
    importance sampling, in which `retained` replaces the first draw. `low_order_quadrature` selects a smaller grid.
    """
    if likelihood.problem.is_conjugate:
        return _marginalize_conjugate(likelihood, mean, factor, key)
    if factor.column_count == 0:
        return _evaluate_point_mass(likelihood, mean, mean[:0])
    mode, potential, conditional = _find_modes(likelihood, mean, factor, differentiable=key is None)
    if key is None:
        rule = build_coefficient_grid(factor.column_count, low_order_quadrature)
    else:
        nodes = sample_importance_nodes(key, factor.column_count, mean.shape[1])
        if retained is not None:
            retained_node = recover_noise(potential, conditional, retained.u - mode) + conditional.whitened_mean
            nodes = nodes.at[0].set(jnp.where(retained.mask, retained_node, nodes[0]))
        rule = weight_importance_nodes(nodes)

    def evaluate_node(node: Array) -> TaskIntegral:
        u = mode + conditional.unwhiten(jnp.broadcast_to(node, mode.shape))
        component = _evaluate_point_mass(likelihood, mean + factor.multiply(u), u)
        return component._replace(log_evidence=component.log_evidence + 0.5 * (node**2 - u**2).sum(0))

    # The gradient recomputes each node, because storing all of them would take many times the memory of the rows.
    components = lax.map(jax.checkpoint(evaluate_node), rule.nodes)
    log_weights = rule.log_weights + conditional.log_det_scale
    integral = combine_components(likelihood.rows, components, log_weights, fold_key(key, 1))
    return integral._replace(coef=mean + factor.multiply(mode), random_effects=mode) if key is None else integral
