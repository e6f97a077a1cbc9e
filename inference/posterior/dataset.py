"""Posterior draws as an xarray dataset, in the user's units and names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from taskzoo.datasets import TaskData
from taskzoo.inference.posterior.alignment import align_factors
from taskzoo.inference.posterior.partition import AlignedLabels
from taskzoo.inference.posterior.rescaling import RawScaleTransform
from taskzoo.inference.result.population import MAX_CORRELATED_INPUTS, PopulationParameters, transform_vectors
from taskzoo.models.model import Model

_ALL_TASKS = slice(None)

#: Maps a variable's name to its dimensions after (chain, draw), and its values with the chains concatenated.
Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]


@dataclass(frozen=True, eq=False)
class PosteriorDatasetBuilder:
    """Builds the labeled posterior of one set of draws."""

    model: Model
    data: TaskData
    population: PopulationParameters
    chains: int
    #: The draws with which hidden units and latent factors are aligned. By default, `population`.
    reference: PopulationParameters | None = None
    #: Whether the latent factors are identified only up to rotation.
    rotate: bool = False

    @cached_property
    def raw_scale(self) -> RawScaleTransform:
        return RawScaleTransform.from_population(self.model, self.population, self.reference or self.population)

    @cached_property
    def rotation(self) -> Float[np.ndarray, "draw factor factor"]:
        """The orthogonal matrices that align the latent factors across draws."""
        reference = self.reference or self.population
        reference_scale = self.raw_scale
        if self.reference is not None:
            reference_scale = RawScaleTransform.from_population(self.model, reference, reference)
        return align_factors(
            loadings=transform_vectors(self.population.loadings.mT, self.raw_scale.alignment),
            reference_loadings=transform_vectors(reference.loadings.mT, reference_scale.alignment),
            reference_scores=reference.factor_scores,
            rotate=self.rotate,
        )

    @property
    def inputs(self) -> list[str]:
        """The names of the per-task coefficients."""
        return list(self.data.inputs if self.model.hidden is None else self.model.hidden.coefficient_names)

    def build_dataset(self, variables: Variables, task_slice: slice = _ALL_TASKS) -> xr.Dataset:
        """Return the non-empty `variables` with their coordinates. Their task axis holds the tasks `task_slice`."""
        first, second = np.triu_indices(min(len(self.inputs), MAX_CORRELATED_INPUTS), 1)
        coords: dict[str, Any] = {
            "task": self.data.tasks[task_slice].to_numpy(),
            "input": self.inputs,
            "pair": [f"{self.inputs[i]}, {self.inputs[j]}" for i, j in zip(first, second, strict=True)],
            "shared_input": list(self.data.shared),
            "feature": list(self.data.task_features),
            "unit": self.inputs[1:],
            "raw_input": list(self.data.inputs),
        }
        dataset = xr.Dataset(
            {
                name: (("chain", "draw", *dims), values.reshape(self.chains, -1, *values.shape[1:]))
                for name, (dims, values) in variables.items()
                if values.size
            }
        )
        return dataset.assign_coords({dim: coords.get(str(dim), np.arange(n)) for dim, n in dataset.sizes.items()})

    def build_posterior(self, coef: np.ndarray, aligned: AlignedLabels | None, learns_population: bool) -> xr.Dataset:
        """Return all posterior variables, given the standardized `coef` and, for a mixture, the `aligned` labels.

        The population's moments are included only if `learns_population` is true.
        """
        population = self.population
        raw_scale = self.raw_scale
        scaling = self.model.scaling
        mean = population.mean[:, None]
        if population.feature_effects is not None:
            feature_effects = population.feature_effects / np.array(scaling.features.scale)[:, None]
            mean = mean - self.data.features.mean(0, keepdims=True) @ feature_effects
        variables = self._build_moment_variables(mean) if learns_population else {}
        if population.field_covariance is not None:
            variables["link_sd"] = ("input",), population.field_covariance.compute_sd(raw_scale.matrix)
        if population.factor_scores.size:
            variables |= self._build_factor_variables()
        if population.feature_effects is not None:
            variables["feature_effect"] = ("feature", "input"), raw_scale.transform_differences(feature_effects)
        variables["shared"] = ("shared_input",), raw_scale.shared
        if raw_scale.hidden is not None:
            variables["hidden_weights"] = ("unit", "raw_input"), raw_scale.hidden
        scalars = {name: values for name, values in population.latents.items() if values.ndim == 1}
        scalars |= self.model.resolved_likelihood.unstandardize_latents(scalars, scaling.scale)
        variables |= {name: ((), values) for name, values in scalars.items()}
        if aligned is not None:
            variables |= self._build_cluster_variables(aligned)
        return self.build_dataset(variables | self.build_task_variables(coef, aligned))

    def build_task_variables(
        self, coef: np.ndarray, aligned: AlignedLabels | None, task_slice: slice = _ALL_TASKS
    ) -> Variables:
        """Return the variables with a task axis for the tasks `task_slice`. See `build_posterior` for the rest."""
        population = self.population
        variables: Variables = {}
        if population.factor_scores.size:
            variables["sources"] = ("task", "source"), population.factor_scores[:, task_slice] @ self.rotation.mT
        if population.noise.ndim == 2:
            variables["task_noise"] = ("task",), population.noise[:, task_slice] * self.model.scaling.scale
        if aligned is not None:
            variables["assignment"] = ("task",), aligned.labels[:, task_slice]
        variables["coef"] = ("task", "input"), self.raw_scale.transform_coefficients(coef[:, task_slice])
        return variables

    def _build_moment_variables(self, mean: Float[np.ndarray, "draw 1 input"]) -> Variables:
        covariance = self.population.total_covariance
        variables: Variables = {"population_mean": (("input",), self.raw_scale.transform_coefficients(mean)[:, 0])}
        sd = covariance.compute_sd(self.raw_scale.matrix)
        if not sd.any():
            return variables
        variables["population_sd"] = ("input",), sd
        if self.population.within_covariance.is_nonzero() and len(self.inputs) <= MAX_CORRELATED_INPUTS:
            correlations = covariance.compute_correlations(self.raw_scale.matrix)
            if correlations.any():
                variables["population_corr"] = ("pair",), correlations
        return variables

    def _build_factor_variables(self) -> Variables:
        loadings = self.rotation @ self.population.loadings.mT
        scores = self.population.factor_scores @ self.rotation.mT
        factor_variances = (loadings**2).sum(-1) * scores.var(1)
        total_variance = factor_variances.sum(1) + self.population.residual_variance + 1e-300
        return {
            "loadings": (("source", "input"), self.raw_scale.transform_differences(loadings)),
            "explained": (("source",), factor_variances / total_variance[:, None]),
        }

    def _build_cluster_variables(self, aligned: AlignedLabels) -> Variables:
        population = self.population
        means = self.raw_scale.transform_coefficients(aligned.relabel_clusters(population.cluster_means))
        variables: Variables = {
            "n_clusters": ((), (aligned.sizes > 0).sum(1)),
            "cluster_size": (("cluster",), aligned.sizes),
            "cluster_mean": (("cluster", "input"), means),
        }
        if population.within_covariance.is_nonzero():
            sd = aligned.relabel_clusters(population.within_covariance.compute_sd(self.raw_scale.matrix))
            variables["cluster_sd"] = ("cluster", "input"), sd
        if population.gate is not None:
            gate = aligned.relabel_clusters(population.gate) @ self.model.scaling.features.build_raw_matrix().T
            gate -= gate[:, :1].copy()
            variables["gate_intercept"] = ("cluster",), gate[..., 0]
            variables["gate"] = ("cluster", "feature"), gate[..., 1:]
        return variables
