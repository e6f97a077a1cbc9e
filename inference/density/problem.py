"""A model and its data, in the form that compiled programs take."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from taskzoo.inference.density.row_blocks import RowBlocks, TaylorExpansion, build_expansion, differentiate_log_kernel
from taskzoo.inference.density.structure import ModelStructure, infer_structure, sample_mixture_latents
from taskzoo.inference.density.unconstrained import Latents, constrain_latents
from taskzoo.inference.gaussian.potential import GaussianPotential
from taskzoo.inference.gaussian.signs import make_largest_entry_positive
from taskzoo.inference.runtime.compilation import jit_to_numpy
from taskzoo.models.law import Law, Tasks
from taskzoo.models.likelihoods import Likelihood
from taskzoo.models.model import Model
from taskzoo.models.program import Population
from taskzoo.models.standardized import StandardizedData

_MAX_AXIS_COUNT = 32
#: The noise sd is at least this fraction of the targets' RMS, because sums of squares lose less noise to rounding.
_NOISE_FLOOR = 1e-6
#: In the Woodbury form, rounding error grows with the cube of the precision, and would create a mode at zero noise.
_WIDE_NOISE_FLOOR = 1e-3


class Parameterization(NamedTuple):
    """The values that a problem takes from its data, and on which the meaning of its latents depends."""

    typical_standard_error: float
    axes: Any
    max_clusters: int | None


class ConstrainedLatents(NamedTuple):
    """The global latents of a draw after fitting."""

    sites: dict[str, Any]
    #: The `parameters` of the model's `StoredPrior`. Empty for any other prior.
    distribution: dict[str, Any]


class Problem(eqx.Module):
    model: Model
    tasks: Tasks
    rows: RowBlocks
    structure: ModelStructure = eqx.field(static=True)
    #: Each row's log likelihood. Unless that is conjugate, this only shapes reparameterizations and proposals.
    expansion: TaylorExpansion
    #: The expansion as each task's potential on the coefficients of all inputs, shared inputs last.
    #: None for wide data, whose potentials are built from the rows each time.
    gram: GaussianPotential | None
    #: An estimate of the standard error of a typical task's coefficients.
    typical_standard_error: float
    min_noise_variance: float

    @classmethod
    def build(cls, model: Model, data: StandardizedData, parameterization: Parameterization | None = None) -> Problem:
        """Return the problem of `model` on `data`. Under another's `parameterization`, its draws apply to this one."""
        rows = RowBlocks.from_data(data, model.resolved_likelihood)
        model = model.strip_metadata()
        likelihood = model.resolved_likelihood
        initial_predictor = likelihood.initialize_predictor(rows.y, rows.row_parameter)  # type: ignore[arg-type]
        # Draws that come without rows need no memory for the tasks' Gram matrices.
        needs_gram = parameterization is None or data.n_rows > 0
        expansion, gram = _expand_likelihood(likelihood, rows, initial_predictor, needs_gram=needs_gram)
        if parameterization is None:
            information = float(expansion.negative_hessian.sum()) * (data.n_rows / max(len(data.y), 1))
            parameterization = Parameterization(
                typical_standard_error=(1 + information / data.tasks.n_tasks) ** -0.5,
                axes=None if model.hidden else _estimate_principal_axes(rows, expansion),
                max_clusters=data.tasks.max_clusters,
            )
        tasks = replace(data.tasks, max_clusters=parameterization.max_clusters, axes=parameterization.axes)
        return cls(
            model=model,
            tasks=tasks,
            rows=rows,
            structure=infer_structure(model, tasks),
            expansion=expansion,
            gram=gram,
            typical_standard_error=parameterization.typical_standard_error,
            min_noise_variance=_compute_noise_floor(data, rows.is_wide) ** 2 if likelihood.learns_noise else 0.0,
        )

    @property
    def parameterization(self) -> Parameterization:
        return Parameterization(self.typical_standard_error, self.tasks.axes, self.tasks.max_clusters)

    def mask_rows(self, held_out: np.ndarray) -> Problem:
        """Return this problem without the rows where `held_out` is true, and with `max_clusters` reset."""
        rows = self.rows.mask_rows(held_out)
        terms: Any = (np.where(rows.mask, term, 0.0) for term in self.expansion)
        return replace(self, rows=rows).with_max_clusters(None).with_expansion(TaylorExpansion(*terms))

    def with_max_clusters(self, max_clusters: int | None) -> Problem:
        """Return this problem with `max_clusters` components for a Dirichlet process, or its truncation if None."""
        tasks = self.tasks.with_max_clusters(max_clusters)
        return replace(self, tasks=tasks, structure=infer_structure(self.model, tasks))

    def with_expansion(self, expansion: TaylorExpansion) -> Problem:
        """Return this problem with `expansion` and the Gram matrices that follow from it."""
        return replace(self, expansion=expansion, gram=_compute_gram(self.rows, expansion))

    @property
    def is_conjugate(self) -> bool:
        return self.model.resolved_likelihood.is_conjugate

    @property
    def has_sufficient_statistics(self) -> bool:
        """Whether the density depends on the rows through `gram` alone."""
        is_linear = self.model.hidden is None or self.model.hidden.is_linear
        return self.is_conjugate and self.gram is not None and is_linear

    @property
    def n_tasks(self) -> int:
        return self.tasks.n_tasks

    @property
    def has_rows(self) -> np.ndarray:
        """Whether each task has rows."""
        return np.asarray(self.rows.row_counts) > 0

    @property
    def stored_effect_count(self) -> int:
        """How many random effects a draw stores per task: the factor scores, or all for importance sampling."""
        return self.structure.effect_factor_count if self.is_conjugate else self.structure.effect_rank

    def constrain_population(self, global_latents: Any, task_latents: Any) -> tuple[Population, Latents]:
        """Return the population and the latent sites at `global_latents` and `task_latents`.

        `global_latents` is an unconstrained vector or `ConstrainedLatents`. For `task_latents`, see
        `constrain_latents`.
        """
        model = self.model
        if isinstance(global_latents, ConstrainedLatents):
            if global_latents.distribution:
                model = eqx.tree_at(lambda model: model.prior.parameters, model, global_latents.distribution)
            global_latents = global_latents.sites
        population, latents = constrain_latents(
            lambda: model.sample_population(self.tasks), global_latents, task_latents, self.typical_standard_error
        )
        if model.resolved_likelihood.learns_noise:
            population = population._replace(noise=jnp.sqrt(population.noise**2 + self.min_noise_variance))
        return population, latents

    def constrain_mixture_latents(self, distribution: Law, vector: Array) -> tuple[tuple[Array, Array, Array], Latents]:
        """Return `sample_mixture_latents(distribution)` and its sites, at the entries of `vector` after the model's."""
        mixture_latents = vector[self.structure.layout.global_count :]
        return constrain_latents(lambda: sample_mixture_latents(distribution), mixture_latents, None)


def build_gram(rows: RowBlocks, expansion: TaylorExpansion) -> Any:
    """Return `Problem.gram` for `rows` and `expansion`."""
    return None if rows.is_wide else rows.build_potential(jnp.concatenate([rows.x, rows.shared_x]), expansion)


_compute_gram = jit_to_numpy(build_gram)


@jit_to_numpy
def _expand_likelihood(likelihood: Likelihood, rows: RowBlocks, eta: Array, *, needs_gram: bool) -> tuple[Any, Any]:
    expansion = build_expansion(eta, *differentiate_log_kernel(likelihood, rows, eta))
    return expansion, build_gram(rows, expansion) if needs_gram else None


def _compute_noise_floor(data: StandardizedData, is_wide: bool) -> float:
    mean_square = (data.y**2).sum() / max(data.n_rows, 1)
    return (_WIDE_NOISE_FLOOR if is_wide else _NOISE_FLOOR) * float(np.sqrt(mean_square))


def _estimate_principal_axes(rows: RowBlocks, expansion: TaylorExpansion) -> Any:
    """Return the principal axes of the tasks' univariate ridge slopes, taken as deviations from the pooled slopes."""
    x = np.asarray(rows.x)
    first_blocks = np.flatnonzero(np.diff(rows.block_task, prepend=-1))
    information = np.add.reduceat(np.einsum("isb,sb->ib", x, expansion.gradient), first_blocks, 1)
    precision = np.add.reduceat(np.einsum("isb,isb,sb->ib", x, x, expansion.negative_hessian), first_blocks, 1)
    pooled_information = precision * information.sum(1, keepdims=True) / (1 + precision.sum(1, keepdims=True))
    slopes = (information - pooled_information) / (1 + precision)
    axes = np.linalg.svd(np.nan_to_num(slopes), full_matrices=False).U[:, :_MAX_AXIS_COUNT]
    return make_largest_entry_positive(axes.T).T
