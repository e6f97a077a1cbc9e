"""Posterior draws as constrained values under their site names, with each draw's coefficient distribution.

Methods return private unconstrained coordinates. Everything that evaluates the model after fitting reads this form
instead, and so does the saved format.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import sparse

from taskzoo.inference.density.padding import drop_rows
from taskzoo.inference.density.problem import ConstrainedLatents, Problem
from taskzoo.inference.density.structure import infer_structure
from taskzoo.inference.draws import Draws
from taskzoo.inference.result.population import PopulationParameters
from taskzoo.inference.runtime.parallel import map_draws
from taskzoo.models import priors
from taskzoo.models.law import TASK_PLATE
from taskzoo.models.model import Model
from taskzoo.models.priors.stored import StoredPrior


class ConstrainedDraws(NamedTuple):
    """Arrays on the standardized scale, with draws on the first axis."""

    sites: dict[str, np.ndarray]
    task_sites: dict[str, np.ndarray]
    #: By site, up to a constant. The sites of the task plate are summed under `TASK_PLATE`.
    log_priors: dict[str, np.ndarray]
    #: None for a custom prior, whose code is evaluated at `sites` instead.
    distribution: StoredPrior | None


def is_built_in(prior: priors.Prior) -> bool:
    """Return whether `prior` is an instance of a class in `tz.priors`, and not of a subclass."""
    return getattr(priors, type(prior).__name__, None) is type(prior)


def constrain_draws(problem: Problem, draws: Draws, population: PopulationParameters) -> ConstrainedDraws:
    """Return the constrained form of the `draws` of `problem`. `population` holds their collapsed hyperparameters."""
    scalars = {name: values for name, values in population.latents.items() if values.ndim == 1}
    inputs = (draws.global_latents, draws.task_latents, draws.base_mean, scalars)
    sparse_bases: dict[int, sparse.csr_array] = {}

    def set_base_aside(start: int, chunk: ConstrainedDraws) -> ConstrainedDraws:
        # A dense base for every draw would take draws x inputs^2 numbers.
        if chunk.distribution is not None and "base" in chunk.distribution.parameters:
            sparse_bases[start] = sparse.csr_array(chunk.distribution.parameters.pop("base"))
        return chunk

    fixed = replace(drop_rows(problem), gram=None)
    constrained = map_draws(_constrain_draw, fixed, inputs, out=set_base_aside)
    if constrained.distribution is None:
        return constrained
    parameters = constrained.distribution.parameters
    base_index = np.zeros(0, int)
    if sparse_bases:
        base = sparse.vstack([sparse_bases[start] for start in sorted(sparse_bases)], format="csr")
        base_index = np.unique(base.indices).astype(int)
        parameters = parameters | {"base": base[:, base_index].toarray()}
    distribution = replace(constrained.distribution, parameters=parameters, base_index=base_index)
    return constrained._replace(distribution=distribution)


def _constrain_draw(problem: Problem, inputs: tuple[Any, Any, Array, dict[str, Array]]) -> ConstrainedDraws:
    global_latents, task_latents, base_mean, scalars = inputs
    latents = problem.constrain_population(global_latents, task_latents)[1]
    # At constrained values, the log priors have no Jacobian terms.
    population, latents = problem.constrain_population(ConstrainedLatents(latents.values, {}), latents.task_values)
    log_priors = dict(latents.site_log_priors)
    if latents.task_values:
        log_priors[TASK_PLATE] = latents.task_log_prior.sum()
    if (mixture := population.distribution.mixture) is not None:
        log_priors |= mixture.weights.compute_log_priors(scalars)
        if mixture.level_scale is not None:
            log_priors["level"] = -0.5 * jnp.sum((base_mean / mixture.level_scale) ** 2)
    distribution = None
    if is_built_in(problem.model.prior):
        distribution = StoredPrior.from_distribution(population.distribution)
        distribution = replace(distribution, base_index=None)  # type: ignore[arg-type]
    sites = {name: value for name, value in latents.values.items() if name in latents.site_log_priors}
    return ConstrainedDraws(sites, latents.task_values, log_priors, distribution)  # type: ignore[arg-type]


def substitute_stored_prior(model: Model, constrained: ConstrainedDraws) -> Model:
    """Return `model` with the first draw of `constrained.distribution` as its prior, unless the prior is custom."""
    if constrained.distribution is None:
        return model
    first_draw = {name: values[0] for name, values in constrained.distribution.parameters.items()}
    return replace(model, prior=replace(constrained.distribution, parameters=first_draw))


def bind_constrained_draws(problem: Problem, draws: Draws, constrained: ConstrainedDraws) -> tuple[Problem, Draws]:
    """Return `problem` and `draws` such that `Problem.constrain_population` reads its values from `constrained`."""
    latents = ConstrainedLatents(constrained.sites, {})
    if constrained.distribution is not None:
        model = substitute_stored_prior(problem.model, constrained)
        problem = replace(problem, model=model, structure=infer_structure(model, problem.tasks))
        # Without the original prior's sites, the compiled programs do not depend on which prior it was.
        sites = {name: constrained.sites[name] for name in problem.structure.layout.unplated_sites}
        latents = ConstrainedLatents(sites, constrained.distribution.parameters)
    return problem, draws._replace(global_latents=latents, task_latents=constrained.task_sites)
