"""Plots of a fit. Each function takes a fit and an optional Matplotlib `ax`, and returns the axes that it drew on."""

from taskzoo.plots.clustering import cluster_count, clusters, coclustering, gates
from taskzoo.plots.fitted_curves import curves
from taskzoo.plots.tasks import coefficients, evolution, loadings, shrinkage

__all__ = [
    "cluster_count",
    "clusters",
    "coclustering",
    "coefficients",
    "curves",
    "evolution",
    "gates",
    "loadings",
    "shrinkage",
]
