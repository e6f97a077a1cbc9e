"""No-pooling estimates: each task's coefficients from its rows alone."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from taskzoo.inference.density.integrals.coefficients import marginalize_coefficients
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.task_likelihood import TaskLikelihood
from taskzoo.inference.draws import Draws
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.runtime.parallel import map_draws

#: The default scale of `Independent()`.
_MIN_PRIOR_SCALE = 2.5
#: The prior's scale is at least this multiple of the root mean square of the fitted coefficients.
_PRIOR_SCALE_MULTIPLE = 3


def _find_modes(fixed: tuple[Problem, Array], draw: Draws) -> Float[Array, "task input"]:
    problem, prior_scale = fixed
    population, _ = problem.constrain_population(draw.global_latents, draw.task_latents)
    prior_mean = jnp.zeros_like(draw.coef.T)
    prior_factor = CovarianceFactor(jnp.zeros((len(prior_scale), 0, 1)), prior_scale[:, None])
    return marginalize_coefficients(TaskLikelihood(problem, population), prior_mean, prior_factor, None, None).coef.T


def estimate_unpooled_modes(problem: Problem, draws: Draws) -> Float[np.ndarray, "draw task input"]:
    """Return each task's mode in `problem`, given the shared coefficients, noise and hidden layer of each of `draws`.

    The prior is that of `Independent()`, or wider where the fitted coefficients are large. Without a prior, a task
    with few rows or separated classes would have no estimate.
    """
    root_mean_square = np.sqrt((draws.coef**2).mean((0, 1)))
    prior_scale = np.maximum(_MIN_PRIOR_SCALE, _PRIOR_SCALE_MULTIPLE * root_mean_square)
    return map_draws(_find_modes, (problem, prior_scale), draws, chunk=10)
