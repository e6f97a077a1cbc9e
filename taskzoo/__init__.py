"""Bayesian multi-task models: share strength between small data sets, and learn which behave alike."""

from importlib import import_module
from types import ModuleType

# ArviZ registers lazy modules for these two, so importing one of their submodules first would load them twice.
import jax  # noqa: F401
import numpyro  # noqa: F401

from taskzoo import datasets
from taskzoo.datasets import DataError, TaskData, TaskSums
from taskzoo.inference.api import fit, load
from taskzoo.inference.approximate.empirical_bayes import EmpiricalBayes
from taskzoo.inference.approximate.svi import SVI
from taskzoo.inference.findings import ConvergenceWarning
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.fits.comparison import compare
from taskzoo.inference.fits.stacking import Stack
from taskzoo.inference.mcmc.nuts import NUTS
from taskzoo.inference.sharding import fit_sharded
from taskzoo.models import averaging, likelihoods, priors, zoo
from taskzoo.models.hidden import HiddenLayer
from taskzoo.models.model import Model
from taskzoo.simulation import Simulation, prior_predictive, simulate

__all__ = [
    "NUTS",
    "SVI",
    "ConvergenceWarning",
    "DataError",
    "EmpiricalBayes",
    "Fit",
    "HiddenLayer",
    "Model",
    "Simulation",
    "Stack",
    "TaskData",
    "TaskSums",
    "averaging",
    "compare",
    "datasets",
    "fit",
    "fit_sharded",
    "likelihoods",
    "load",
    "plots",
    "prior_predictive",
    "priors",
    "simulate",
    "zoo",
]


def __getattr__(name: str) -> ModuleType:
    # These two are slow to import, and the second is optional.
    if name in ("plots", "sklearn"):
        return import_module(f"taskzoo.{name}")
    raise AttributeError(f"module 'taskzoo' has no attribute {name!r}")
