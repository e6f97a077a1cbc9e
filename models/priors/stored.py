"""A prior that replays the coefficient distribution of a posterior draw.

Scores and new tasks of a fitted built-in prior are computed from it. They therefore stay the same when that prior's
code changes, and priors whose distributions have equal shapes share their compiled programs.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from taskzoo.models.field import Field
from taskzoo.models.law import Law, Mixture, Tasks
from taskzoo.models.priors.base import Prior
from taskzoo.models.priors.fields import Autoregression, LaplacianField, RandomWalk
from taskzoo.models.priors.sources import sample_laplace_scales
from taskzoo.models.weights import Dirichlet, Gamma, Gate, StickBreaking, Weights

#: Saved files hold these names.
_STRUCTURES: dict[str, type] = {
    "dirichlet": Dirichlet,
    "gate": Gate,
    "stick_breaking": StickBreaking,
    "random_walk": RandomWalk,
    "autoregression": Autoregression,
    "laplacian": LaplacianField,
}


class StoredPrior(Prior):
    """A `Law` as plain arrays that do not depend on the tasks.

    Attributes:
        parameters: the arrays by name. "mean" is always present. "factor", "scale", "trend" and "level_scale" are
            those of `Law` and `Mixture`, "base" holds the entries of the base at `base_index`, and the rest belong to
            `structure`. In a fit's draws, each has a leading draw axis.
        structure: the type of the mixture's weights or of the field, or None if there is neither.
        max_clusters: the number of mixture components.
        base_index: the flat indices of the nonzero entries of the base. Most bases are diagonal.
        base_rank: the number of columns of the base.
        factor_symmetry: the `sources` of the `Law`.
        has_laplace_factors: whether each task scales the columns of "factor" so that its scores are Laplace variates.
    """

    parameters: dict[str, Any]
    structure: str | None = eqx.field(static=True)
    max_clusters: int = eqx.field(static=True)
    base_index: Int[np.ndarray, " entry"]
    base_rank: int = eqx.field(static=True)
    factor_symmetry: Any = eqx.field(static=True)
    has_laplace_factors: bool = eqx.field(static=True)

    @classmethod
    def from_distribution(cls, distribution: Law) -> StoredPrior:
        """Return the prior that replays `distribution`, which a built-in prior returned. Its base is dense."""
        parameters = {name: getattr(distribution, name) for name in ("mean", "factor", "scale", "trend")}
        parameters["base"] = distribution.base.ravel()
        component: Weights | Field | None = distribution.field
        if distribution.mixture is not None:
            component = distribution.mixture.weights
            parameters["level_scale"] = distribution.mixture.level_scale
        match component:
            case Gate(coefficients=coefficients):
                parameters["gate"] = coefficients
            case StickBreaking(concentration=Gamma(shape=shape, rate=rate)):
                parameters |= {"concentration_shape": shape, "concentration_rate": rate}
            case Dirichlet(concentration=concentration) | StickBreaking(concentration=concentration):
                parameters["concentration"] = concentration
            case Autoregression(persistence=persistence):
                parameters["persistence"] = persistence
            case LaplacianField(level_precision=level_precision):
                parameters["level_precision"] = level_precision
        structure_names = {structure_type: name for name, structure_type in _STRUCTURES.items()}
        return cls(
            parameters={name: value for name, value in parameters.items() if value is not None and jnp.size(value)},
            structure=None if component is None else structure_names[type(component)],
            max_clusters=distribution.max_clusters,
            base_index=np.arange(distribution.base.size),
            base_rank=distribution.base.shape[1],
            factor_symmetry=distribution.sources,
            has_laplace_factors=distribution.source_scale is not None,
        )

    def __call__(self, tasks: Tasks) -> Law:
        parameters = self.parameters
        mixture = field = factor_scale = None
        if self.structure is not None:
            structure_type: Any = _STRUCTURES[self.structure]
            base = jnp.zeros(tasks.n_inputs * self.base_rank).at[self.base_index].set(parameters["base"])
            base = base.reshape(tasks.n_inputs, self.base_rank)
            if issubclass(structure_type, Field):
                arguments = [parameters[name] for name in ("persistence", "level_precision") if name in parameters]
                field = structure_type.from_links(tasks.graph, base, *arguments)
            else:
                mixture = Mixture(self._build_weights(structure_type, tasks), base, parameters.get("level_scale"))
        if self.has_laplace_factors:
            factor_scale = sample_laplace_scales(tasks, parameters["factor"].shape[-1])
        return Law(
            parameters["mean"],
            parameters.get("factor"),
            parameters.get("scale"),
            trend=parameters.get("trend"),
            mixture=mixture,
            field=field,
            source_scale=factor_scale,
            sources=self.factor_symmetry,
        )

    def _build_weights(self, weights_type: Any, tasks: Tasks) -> Weights:
        parameters = self.parameters
        if weights_type is Gate:
            return Gate(self.max_clusters, parameters["gate"], tasks.features)
        if "concentration" in parameters:
            return weights_type(self.max_clusters, parameters["concentration"])
        hyperprior = Gamma(parameters["concentration_shape"], parameters["concentration_rate"])
        return weights_type(self.max_clusters, hyperprior)
