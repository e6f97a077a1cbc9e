"""A model with the result of fitting it, and the quantities that its fit and any adapted fits derive from that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taskzoo.datasets import TaskData
from taskzoo.datasets.errors import format_list
from taskzoo.inference.diagnostics.convergence import find_varying
from taskzoo.inference.findings import Diagnosis, Finding
from taskzoo.inference.posterior.cluster_summaries import IDENTICAL_CLUSTERS, WEAK_CLUSTERS, assess_cluster_evidence
from taskzoo.inference.posterior.dataset import PosteriorDatasetBuilder
from taskzoo.inference.posterior.partition import AlignedLabels
from taskzoo.inference.posterior.prediction import Predictor
from taskzoo.inference.posterior.residual_checks import NO_RESIDUALS, check_residuals
from taskzoo.inference.result.method import Method, Result
from taskzoo.models.model import Model


@dataclass(frozen=True, eq=False)
class FittedModel:
    model: Model
    data: TaskData
    method: Method
    result: Result
    #: The number of rows that were fitted, whether or not `data` holds them.
    row_count: int
    show_progress: bool | None = None
    #: A loaded fit keeps the conclusions that it was saved with.
    stored_diagnosis: Diagnosis | None = None
    stored_cluster_evidence: str | None = None

    @cached_property
    def has_hyperparameters(self) -> bool:
        """Whether the population's mean or covariance is learned."""
        population = self.result.population
        return bool(find_varying(population.mean).any() or find_varying(population.total_covariance.compute_sd()).any())

    @cached_property
    def dataset_builder(self) -> PosteriorDatasetBuilder:
        rotate = self.result.problem.structure.factor_symmetry == "rotate"
        return PosteriorDatasetBuilder(self.model, self.data, self.result.population, self.result.chains, rotate=rotate)

    @cached_property
    def aligned_labels(self) -> AlignedLabels:
        return AlignedLabels(self.result.draws.labels, self.result.problem.structure.max_clusters)

    @property
    def reported_cluster_count(self) -> int:
        """The number of clusters that summaries list: all components, or those that a Dirichlet process ever uses."""
        if self.result.problem.structure.is_nonparametric:
            return int(self.aligned_labels.labels.max()) + 1
        return self.aligned_labels.max_clusters

    @cached_property
    def cluster_evidence(self) -> str:
        if self.result.problem.structure.max_clusters == 1:
            return "weak"
        return self.stored_cluster_evidence or assess_cluster_evidence(self.aligned_labels, self.result)

    @cached_property
    def predictor(self) -> Predictor:
        population = self.result.population
        coef = self.result.draws.coef
        return Predictor(self.model, population, coef, population.noise, np.arange(len(coef)))

    @cached_property
    def diagnosis(self) -> Diagnosis:
        if self.stored_diagnosis is not None:
            return self.stored_diagnosis
        problem = self.result.problem
        findings = [*self.result.findings, *check_residuals(self.predictor, self.data, problem.min_noise_variance)]
        if self.data.n_rows < self.row_count:
            findings.append(NO_RESIDUALS)
        if problem.structure.max_clusters > 1 and self.cluster_evidence != "clear":
            findings.append(WEAK_CLUSTERS if self.cluster_evidence == "weak" else IDENTICAL_CLUSTERS)
        if self.data.task_features and not problem.structure.uses_features:
            message = f"The prior uses none of the task features ({format_list(self.data.task_features, 4)})."
            remedy = "To use them, choose TaskFeatures, Gated, or Clusters(k, shift=True)."
            findings.append(Finding("note", "unused task features", message, remedy))
        return Diagnosis(tuple(findings), dict(self.result.metrics))
