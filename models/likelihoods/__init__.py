"""Likelihoods: the distribution of a row's target given its linear predictor."""

from taskzoo.models.likelihoods.base import Likelihood
from taskzoo.models.likelihoods.bernoulli import Bernoulli
from taskzoo.models.likelihoods.binomial import Binomial
from taskzoo.models.likelihoods.gaussian import Gaussian
from taskzoo.models.likelihoods.poisson import Poisson

__all__ = ["Bernoulli", "Binomial", "Gaussian", "Likelihood", "Poisson"]
