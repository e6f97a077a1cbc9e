"""Writing a `SavedFit` to a file, and reading one from a file of any format."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import xarray as xr

from taskzoo.datasets import DataError
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.result.constrained import constrain_draws, is_built_in, substitute_stored_prior
from taskzoo.inference.result.method import Result
from taskzoo.inference.result.population import compute_population_parameters
from taskzoo.inference.storage.migrate_v1 import migrate_from_v1
from taskzoo.inference.storage.netcdf import read_file, write_file
from taskzoo.inference.storage.schema import CustomPriorPlaceholder, SavedFit, from_records, to_records
from taskzoo.models.priors import Prior

#: The number of draws on which a custom prior is compared with the one that was fitted.
_CHECKED_DRAW_COUNT = 10


def write_fit(path: Path, saved: SavedFit, arviz_groups: dict[str, xr.Dataset]) -> None:
    """Write `saved` and `arviz_groups` to `path`."""
    model = saved.model
    if not is_built_in(model.prior):
        model = replace(model, prior=CustomPriorPlaceholder(type(model.prior).__name__))
    result = replace(saved.result, stored_draws=saved.result.constrained)
    write_file(path, to_records(replace(saved, model=model, result=result)), arviz_groups)


def read_fit(path: Path, custom_prior: Prior | None) -> SavedFit:
    """Return the fit at `path`, with its unsaved attributes rebuilt. `custom_prior` replaces a placeholder."""
    version, document = read_file(path)
    saved: SavedFit = from_records(migrate_from_v1(document) if version == 1 else document)
    model = saved.model
    if isinstance(model.prior, CustomPriorPlaceholder):
        name = model.prior.name
        if custom_prior is None or type(custom_prior).__name__ != name:
            raise DataError(f"This fit has a custom prior. Pass it back in: tz.load(path, prior={name}(...)).")
        model = replace(model, prior=custom_prior.resolve(saved.data))
    elif custom_prior is not None:
        raise DataError(f"This fit holds its own {type(model.prior).__name__} prior. Leave prior= out.")

    rows = model.standardized(saved.data).with_graph(saved.links)
    stored_draws = saved.result.stored_draws
    evaluated_model = model if stored_draws is None else substitute_stored_prior(model, stored_draws)
    result = replace(saved.result, problem=Problem.build(evaluated_model, rows, saved.parameterization))
    if custom_prior is not None and not _reproduces_fit(result):
        raise DataError(f"This {name} prior is not the one that was fitted. Check its settings and its code.")

    new_tasks = saved.new_tasks
    if new_tasks is not None:
        predictor = replace(new_tasks.posterior.predictor, model=model, population=result.population)
        new_tasks = replace(new_tasks, posterior=replace(new_tasks.posterior, predictor=predictor))
    return replace(saved, model=model, result=result, new_tasks=new_tasks)


def _reproduces_fit(result: Result) -> bool:
    """Return whether the prior of `result.problem` gives the stored population and log priors at the first draws."""
    first_draws = slice(_CHECKED_DRAW_COUNT)
    structure = result.problem.structure
    stored_sizes = (result.population.cluster_means.shape[1], result.draws.base_mean.shape[1])
    if (structure.max_clusters, structure.base_rank) != stored_sizes:
        return False
    if result.stored_draws is None:
        # Only format 1 has unconstrained latents, and it has no log priors.
        layout = structure.layout
        if (layout.global_count, layout.task_latent_count) != (
            result.draws.global_latents.shape[1],
            result.draws.task_latents.shape[1],
        ):
            return False
    try:
        problem, draws = result.bind_constrained()
        draws = draws.take(first_draws)
        population = compute_population_parameters(problem, draws, np.random.default_rng(0))
        expected = (result.population, result.constrained.log_priors)
        expected = jax.tree.map(lambda values: values[first_draws], expected)
        # Collapsed hyperparameters are drawn at random, and the noise floor depends on rows that may be absent.
        population = population._replace(latents=expected[0].latents, noise=expected[0].noise)
        actual = (population, constrain_draws(problem, draws, population).log_priors)
    except DataError:
        return False
    actual_leaves, actual_structure = jax.tree.flatten(actual)
    expected_leaves, expected_structure = jax.tree.flatten(expected)
    return str(actual_structure) == str(expected_structure) and all(
        new.shape == old.shape and np.allclose(new, old)
        for new, old in zip(actual_leaves, expected_leaves, strict=True)
    )
