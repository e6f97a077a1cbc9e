"""Priors over the task coefficients, on the standardized scale."""

from taskzoo.models.field import Field, Links
from taskzoo.models.law import CLUSTER_PLATE, TASK_PLATE, Law, Mixture, Tasks
from taskzoo.models.priors.base import Prior
from taskzoo.models.priors.clusters import Clusters, Gated
from taskzoo.models.priors.dirichlet_process import DirichletProcess, Normal, NormalGamma
from taskzoo.models.priors.evolving import Evolving
from taskzoo.models.priors.graph import Graph
from taskzoo.models.priors.single import Independent, Pooled, SharedMean, TaskFeatures
from taskzoo.models.priors.sources import SparseLoadings, SparseSources, Subspace
from taskzoo.models.weights import Gamma

__all__ = [
    "CLUSTER_PLATE",
    "TASK_PLATE",
    "Clusters",
    "DirichletProcess",
    "Evolving",
    "Field",
    "Gamma",
    "Gated",
    "Graph",
    "Independent",
    "Law",
    "Links",
    "Mixture",
    "Normal",
    "NormalGamma",
    "Pooled",
    "Prior",
    "SharedMean",
    "SparseLoadings",
    "SparseSources",
    "Subspace",
    "TaskFeatures",
    "Tasks",
]
